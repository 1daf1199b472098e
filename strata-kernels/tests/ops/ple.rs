//! The n-gram embedding's gate and convolution.

use crate::kit::{Rig, assert_close};
use crate::ple_layer::PleLayer;
use crate::sequences::{Sequence, check_generated_windows, check_prompt_cuts, random_tokens};

crate::on_both_devices!(matches_its_definition, prompt_cuts_change_no_byte, windows_and_rejections_change_no_byte);

fn matches_its_definition(rig: &Rig) {
    for (width, dilation, prompt) in [(2560, 3, 20), (72, 2, 0), (200, 4, 5)] {
        let layer = PleLayer::new(rig, width, dilation);
        let tokens = random_tokens(rig, &layer, prompt + 14);
        let sequence = Sequence::new(rig, &layer, &tokens).read(rig, &layer, prompt, usize::MAX).finish(rig, &layer);
        assert_close(&sequence.outputs(), &layer.reference(&tokens), 1e-5, &format!("width {width}"));
    }
}

fn prompt_cuts_change_no_byte(rig: &Rig) {
    check_prompt_cuts(rig, &PleLayer::new(rig, 136, 3), 45, &[1, 7, 10, 32]);
}

fn windows_and_rejections_change_no_byte(rig: &Rig) {
    check_generated_windows(rig, &PleLayer::new(rig, 136, 3));
}
