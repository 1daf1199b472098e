//! The gated activation.

use strata_kernels::ops::Swiglu;

use crate::kit::{Rig, assert_close};

crate::on_both_devices!(matches_its_definition);

fn matches_its_definition(rig: &Rig) {
    for (count, rms) in [(8, 1.0), (40_008, 2.0), (1536, 80.0)] {
        let (gate, up) = (rig.random(count, rms), rig.random(count, 1.0));
        let output = rig.poisoned_activations(count);
        rig.run(&[Swiglu { gate: rig.activations(&gate), up: rig.activations(&up), output, count }.into()]);
        let expected = gate.iter().zip(&up).map(|(&gate, &up)| f64::from(gate * up) / (1.0 + f64::from(-gate).exp()));
        let tolerance = if rig.is_gpu() { 5e-4 } else { 1e-6 };
        assert_close(&rig.read_activations(output, count), &expected.collect::<Vec<_>>(), tolerance, "swiglu");
    }
}
