//! Operations with sizes that the kernels cannot take, which safe code may build and must not crash on.

use fastrand::Rng;
use strata_kernels::ops::*;
use strata_kernels::{Error, pack};

use crate::kit::Rig;

crate::on_both_devices!(a_device_refuses_a_bad_operation_before_it_runs_any);

pub fn matrix(format: Format, inputs: u32, outputs: u32) -> Matrix {
    let strip_bytes = pack::strip_bytes(format, inputs as usize) as u32;
    Matrix { format, inputs, outputs, strip_bytes, ..Matrix::default() }
}

fn project(weights: Matrix, part_count: u32) -> Op {
    let parts = [Part { weights, ..Part::default() }; MAX_PARTS as usize];
    Project { kind: RowKind::Generated, rows: 1, parts, part_count, ..Project::default() }.into()
}

fn a_device_refuses_a_bad_operation_before_it_runs_any(rig: &Rig) {
    let (good, output) = (matrix(Format::Q4_K, 256, 16), rig.activations(&[7.0; 8]));
    let first = Swiglu { gate: rig.activations(&[0.0; 8]), up: rig.activations(&[1.0; 8]), output, count: 8 };
    let scratch = rig.device.allocate(1 << 20).unwrap();
    for (op, message) in [
        (project(good, 6), "cannot run `project`: the number of matrices is 6, and only 1 to 5"),
        (project(good, 0), "the number of matrices is 0"),
        (project(Matrix { outputs: 0, ..good }, 1), "outputs is 0"),
        (project(Matrix { strip_bytes: 16, ..good }, 1), "a strip's size is 16, where the other sizes call for 2368"),
        (project(matrix(Format::Q4_K, 320, 16), 1), "only multiples of 256"),
        (Attention { heads: 4, head_width: 64, ..Attention::default() }.into(), "the number of key heads is 0"),
        (Place { count: 2000, active: 1, ..Place::default() }.into(), "the number of experts is 2000"),
        (Sample { width: 8, vocabulary: 9, ..Sample::default() }.into(), "the vocabulary is 9"),
    ] {
        let ops = [first.into(), op];
        // SAFETY: the first operation names the rig's buffers, and the second is refused.
        let (run, profile) = unsafe { (rig.device.run(&ops, &scratch), rig.device.profile(&ops, &scratch)) };
        for error in [run.err(), profile.err(), rig.device.record(&ops, &scratch).err()] {
            assert!(
                matches!(&error, Some(Error::InvalidOp(error)) if error.to_string().contains(message)),
                "{error:?}"
            );
        }
        assert_eq!((op.launches(90), rig.device.scratch_bytes(&[op])), (0, 0), "{message}");
    }
    assert_eq!(rig.read_activations(output, 8), [7.0; 8]);
}

/// Sizes that are mostly sound and now and then extreme.
struct Sizes(Rng);

impl Sizes {
    fn or_odd(&mut self, usual: &[u32]) -> u32 {
        let odd = [0, 1, 5, 6, 8, 17, 129, 1 << 10, 1 << 16, 1 << 20, 1 << 24, i32::MAX as u32, 1 << 31, u32::MAX];
        let choices = if self.0.u8(..6) == 0 { &odd } else { usual };
        choices[self.0.usize(..choices.len())]
    }

    fn matrix(&mut self, inputs: u32, outputs: u32) -> Matrix {
        matrix(Format::ALL[self.0.usize(..Format::ALL.len())], inputs, outputs)
    }

    fn one_of_each(&mut self) -> [Op; 18] {
        let kind = if self.0.bool() { RowKind::Prompt } else { RowKind::Generated };
        let (rows, width, hidden) = (self.or_odd(&[1, 9, 128]), self.or_odd(&[256, 2560]), self.or_odd(&[256, 768]));
        let (count, active, heads, shared) =
            (self.or_odd(&[512]), self.or_odd(&[10]), self.or_odd(&[24]), self.or_odd(&[2]));
        let window = Window { count: rows, kind, depth: self.or_odd(&[128, 40_000]), ..Window::default() };
        let residual = Residual { stream_count: self.or_odd(&[4]), ..Residual::default() };
        let grid = PatchGrid { rows: self.or_odd(&[2, 40]), columns: self.or_odd(&[6]) };
        let (weights, wide) = (self.matrix(width, hidden), width.wrapping_mul(4));
        let parts = [Sink::Residual, Sink::Floats, Sink::Activations, Sink::Floats, Sink::Floats].map(|sink| Part {
            weights: self.matrix(width, hidden),
            sink,
            ..Part::default()
        });
        let [gate, up, down] = [width, width, hidden]
            .map(|inputs| self.matrix(inputs, 1))
            .map(|Matrix { format, strip_bytes, .. }| ExpertMatrix { offset: 0, format, strip_bytes });
        let (shared_gate, shared_up, shared_down) = (weights, weights, self.matrix(hidden, width));
        let experts = Experts { kind, rows, count, active, width, hidden, gate, up, down, ..Default::default() };
        let indexer = Indexer { heads: self.or_odd(&[0, 4]), budget_blocks: self.or_odd(&[512]), ..Default::default() };
        let (head_width, output) = (self.or_odd(&[64, 256]), std::ptr::dangling_mut());
        [
            Advance { count, ..Default::default() }.into(),
            Attention { window, heads, kv_heads: shared, head_width, indexer, output, ..Default::default() }.into(),
            Embed { window, table: weights, stream_count: residual.stream_count, ..Default::default() }.into(),
            Experts { shared_gate, shared_up, shared_down, residual, ..experts }.into(),
            Gdn { window, key_heads: shared, value_heads: heads, ..Default::default() }.into(),
            Gelu { rows, width, ..Default::default() }.into(),
            LayerNorm { rows, width, ..Default::default() }.into(),
            Mix { kind, rows, down: self.matrix(wide, hidden), up: self.matrix(hidden, wide), ..Default::default() }
                .into(),
            Norm { rows, width, ..Default::default() }.into(),
            PatchAttention { grid, heads, head_width, ..Default::default() }.into(),
            Patches { grid, side: active, position_side: heads, width, ..Default::default() }.into(),
            Pick { window, width, count, ..Default::default() }.into(),
            Place { rows, count, active, width, ..Default::default() }.into(),
            Ple { window, width, dilation: shared, ..Default::default() }.into(),
            Project { kind, rows, parts, part_count: self.or_odd(&[1, 5]), residual, ..Default::default() }.into(),
            Refine { weights, rows, groups: shared, ..Default::default() }.into(),
            Sample { rows, width, vocabulary: hidden, ..Default::default() }.into(),
            Swiglu { count: rows as usize * width as usize, ..Default::default() }.into(),
        ]
    }
}

/// In a build with nvcc, each operation that passes its check goes through its launcher.
#[test]
fn a_dry_run_survives_any_sizes() {
    const ROUNDS: usize = 10_000;
    let (mut sizes, mut accepted) = (Sizes(Rng::with_seed(1)), [0; 18]);
    for round in 0..ROUNDS {
        for (op, accepted) in sizes.one_of_each().iter().zip(&mut accepted) {
            let launches = op.launches([75, 86, 90][round % 3]);
            assert!(op.check().is_ok() || launches == 0, "{op:?}");
            *accepted += usize::from(op.check().is_ok());
        }
    }
    assert!(accepted.iter().all(|count| (ROUNDS / 10..ROUNDS).contains(count)), "{accepted:?}");
}
