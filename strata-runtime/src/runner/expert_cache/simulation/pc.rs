//! A gaming PC that runs Flash-Next in 12 GiB. Its link and its CPU slow each other down, since both read the same RAM.

pub const ALL_LAYERS: usize = 48;
pub const SLOTS: usize = 5800;
pub const BLOB: f64 = 1.4e6;
/// The dense weights of one layer.
const DENSE: f64 = 3.4e9 / ALL_LAYERS as f64;
/// The seconds that a layer's launches take, that asking the CPU does, and that starting a copy does.
const LAUNCHES: f64 = 40e-6;
const ASKING: f64 = 8e-6;
const STARTING: f64 = 4e-6;

/// Its rates are in GB/s.
#[derive(Clone, Copy, Debug)]
pub struct Pc {
    pub link: f64,
    pub ram: f64,
    /// At which the CPU alone computes experts, for one row and for four.
    pub cpu: [f64; 2],
    /// The GPU's memory, and its prompt tokens a second if it lacked no expert.
    pub card: (f64, f64),
}

/// Some experts that the CPU computes, and their rows in all.
#[derive(Clone, Copy, Default)]
pub struct HostWork {
    pub experts: usize,
    pub rows: usize,
}

impl Pc {
    /// The link's seconds for an expert while the CPU rests.
    pub fn copy_time(&self) -> f64 {
        BLOB / 1e9 / self.link.min(self.ram)
    }

    /// The GPU's seconds for a layer in which it reads so many experts. Generated rows add nothing to that reading.
    pub fn gpu_time(&self, prompt_rows: usize, experts: usize) -> f64 {
        let reading = (DENSE + experts as f64 * BLOB) / 1e9 / self.card.0;
        LAUNCHES + reading + prompt_rows as f64 / self.card.1 / ALL_LAYERS as f64
    }

    /// Starts the link and the CPU together, and gives the seconds until each has ended. Meanwhile the link also works
    /// on the `background` copies, which take half of its rate.
    pub fn serve(&self, copies: f64, host: HostWork, background: &mut f64) -> [f64; 2] {
        let [one, four] = self.cpu.map(|rate| BLOB / 1e9 / rate);
        let alone = one * host.experts as f64 + (four - one) / 3.0 * (host.rows - host.experts) as f64;
        let (mut left, mut ends, mut now) = ([copies, host.experts as f64, *background], [0.0; 2], 0.0);
        while left[0] > 0.0 || left[1] > 0.0 {
            let is_busy = left.map(|left| f64::from(left > 0.0));
            let link = self.link * 1e9 / BLOB / (is_busy[0] + is_busy[2]).max(1.0);
            let wanted = [is_busy[0] * link, is_busy[1] * host.experts as f64 / alone.max(one), is_busy[2] * link];
            let rates = wanted.map(|rate| rate * (self.ram * 1e9 / BLOB / wanted.iter().sum::<f64>()).min(1.0));
            let times = [0, 1, 2].map(|flow| if left[flow] > 0.0 { left[flow] / rates[flow] } else { f64::MAX });
            let step = times.into_iter().fold(f64::MAX, f64::min);
            now += step;
            left = [0, 1, 2].map(|flow| if times[flow] == step { 0.0 } else { left[flow] - step * rates[flow] });
            ends = [0, 1].map(|flow| if is_busy[flow] > 0.0 { now + [STARTING, ASKING][flow] } else { ends[flow] });
        }
        *background = left[2];
        ends
    }

    /// What loading finds, with the link and the CPU at work together: the seconds for an expert's copy, for its first row
    /// on the CPU, and for each further one. The CPU is given so many `experts`, with one row and then with `rows`.
    pub fn measure(&self, experts: usize, rows: usize) -> [f64; 3] {
        let copies = (64 << 20) as f64 / BLOB;
        let [one, many] =
            [1, rows].map(|rows| self.serve(copies, HostWork { experts, rows: experts * rows }, &mut 0.0));
        [one[0] / copies, one[1] / experts as f64, (many[1] - one[1]) / (experts * (rows - 1)) as f64]
    }
}
