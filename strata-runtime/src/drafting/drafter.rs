//! One request's guesses at its next tokens, and how often each kind of guess has been right.
//!
//! Every guess is scored against the tokens that came, checked or not, so a poor source is watched without spending rows
//! on it.

use super::lookup::{Lookup, MATCH_LENGTHS};

/// The draft layer's guesses are told apart by the probability that it gives them. Each class has its least
/// probability, and the chance of being right and the share of the guesses that are assumed at first.
const CLASSES: [(f32, f64, f64); 4] = [(0.9, 0.85, 0.55), (0.6, 0.7, 0.2), (0.3, 0.5, 0.15), (0.0, 0.3, 0.1)];
/// The weight that a guess keeps after each later one.
const MEMORY: f64 = 0.99;
/// The guesses that a belief at a request's start is worth.
const BELIEF: f64 = 4.0;

/// The chance that a source's next guess is right, given that those before it were.
#[derive(Clone, Copy)]
struct Acceptance {
    right: f64,
    tried: f64,
}

impl Acceptance {
    /// A belief that a few guesses can overturn.
    fn expecting(chance: f64) -> Self {
        Self { right: BELIEF * chance, tried: BELIEF }
    }

    fn chance(self) -> f64 {
        self.right / self.tried
    }

    fn observe(&mut self, is_right: bool) {
        self.tried = self.tried * MEMORY + 1.0;
        self.right = self.right * MEMORY + f64::from(is_right);
    }
}

/// How the draft layer has done, for each class.
#[derive(Clone, Copy)]
pub(super) struct Record {
    acceptance: [Acceptance; CLASSES.len()],
    counts: [f64; CLASSES.len()],
}

impl Default for Record {
    fn default() -> Self {
        let acceptance = CLASSES.map(|(_, chance, _)| Acceptance::expecting(chance));
        Self { acceptance, counts: CLASSES.map(|(_, _, share)| BELIEF * share) }
    }
}

impl Record {
    /// The belief with which another request starts. It is never so poor that the draft layer is not tried.
    pub(super) fn handed_on(&self) -> Self {
        let mut record = Self::default();
        for (class, (share, chance)) in self.classes().enumerate() {
            record.acceptance[class] = Acceptance::expecting(chance.max(CLASSES[class].1 / 2.0));
            record.counts[class] = BELIEF * share;
        }
        record
    }

    /// Each class's share of the guesses, and its chance.
    pub(super) fn classes(&self) -> impl Iterator<Item = (f64, f64)> {
        let total: f64 = self.counts.iter().sum();
        self.counts.iter().zip(&self.acceptance).map(move |(count, acceptance)| (count / total, acceptance.chance()))
    }

    /// The chance of a guess that has not been made yet.
    pub(super) fn chance(&self) -> f64 {
        self.classes().map(|(share, chance)| share * chance).sum()
    }

    fn observe(&mut self, class: usize, is_right: bool) {
        self.acceptance[class].observe(is_right);
        self.counts = self.counts.map(|count| count * MEMORY);
        self.counts[class] += 1.0;
    }
}

pub(crate) struct Drafter {
    layer_guesses: Vec<u32>,
    /// One for each of those.
    layer_classes: Vec<usize>,
    pub(super) layer: Record,
    lookup: Option<Lookup>,
    lookup_guesses: Option<(usize, Vec<u32>)>,
    by_match: [Acceptance; MATCH_LENGTHS.len()],
}

impl Drafter {
    /// Indexes the prompt if `lookup` is set, which takes a while for a long one.
    pub(crate) fn new(prompt: &[u32], lookup: bool) -> Self {
        Self {
            layer_guesses: Vec::new(),
            layer_classes: Vec::new(),
            layer: Record::default(),
            lookup: lookup.then(|| Lookup::new(prompt)),
            lookup_guesses: None,
            by_match: [0.85, 0.6, 0.35].map(Acceptance::expecting),
        }
    }

    /// Takes the tokens that a window gave, and the draft layer's guesses at those after them with their log probabilities.
    pub(crate) fn advance(&mut self, tokens: &[u32], layer_guesses: Vec<u32>, logprobs: &[f32], most: usize) {
        for (is_right, &class) in verdicts(&self.layer_guesses, tokens).zip(&self.layer_classes) {
            self.layer.observe(class, is_right);
        }
        let class =
            |logprob: &f32| CLASSES.iter().position(|class| logprob.exp() >= class.0).unwrap_or(CLASSES.len() - 1);
        (self.layer_guesses, self.layer_classes) = (layer_guesses, logprobs.iter().map(class).collect());
        if let Some((class, guesses)) = &self.lookup_guesses {
            verdicts(guesses, tokens).for_each(|is_right| self.by_match[*class].observe(is_right));
        }
        if let Some(lookup) = &mut self.lookup {
            lookup.extend(tokens);
            self.lookup_guesses = lookup.guess(most);
        }
    }

    /// The lookup's guesses, and the chance of each.
    fn looked_up(&self) -> Option<(&[u32], f64)> {
        self.lookup_guesses.as_ref().map(|(class, guesses)| (&guesses[..], self.by_match[*class].chance()))
    }

    /// The same if they are better than the draft layer's. Such copying is likely to go on, and needs no steps.
    pub(super) fn copying(&self) -> Option<(&[u32], f64)> {
        self.looked_up().filter(|&(_, chance)| chance > self.layer.chance())
    }

    /// The best guesses, each with the chance that it and all before it are right.
    pub(super) fn offer(&self) -> Vec<(u32, f64)> {
        let layer_chance = |index: usize| self.layer.acceptance[self.layer_classes[index]].chance();
        let is_better = |&(guesses, chance): &(&[u32], f64)| {
            guesses.starts_with(&self.layer_guesses) || chance > self.layer.chance()
        };
        let (guesses, copy_chance) = self.looked_up().filter(is_better).unwrap_or((&self.layer_guesses, 0.0));
        let mut chance = 1.0;
        let rated = guesses.iter().enumerate().map(|(index, &guess)| {
            let seconded = self.layer_guesses.get(index) == Some(&guess);
            chance *= if seconded { copy_chance.max(layer_chance(index)) } else { copy_chance };
            (guess, chance)
        });
        rated.collect()
    }
}

/// Whether each guess was right, up to the first that was not.
fn verdicts(guesses: &[u32], tokens: &[u32]) -> impl Iterator<Item = bool> + use<> {
    let right = guesses.iter().zip(tokens).take_while(|(guess, token)| guess == token).count();
    (0..guesses.len().min(tokens.len()).min(right + 1)).map(move |index| index < right)
}
