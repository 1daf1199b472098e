//! The gated delta net.

use crate::gdn_layer::GdnLayer;
use crate::kit::{Rig, assert_close};
use crate::sequences::{Sequence, check_generated_windows, check_prompt_cuts, random_tokens};

crate::on_both_devices!(
    matches_its_definition,
    holds_for_tiny_huge_and_repeated_inputs,
    prompt_cuts_change_no_byte,
    long_prompts_change_no_byte,
    windows_and_rejections_change_no_byte,
);

#[track_caller]
fn check(rig: &Rig, layer: &GdnLayer, tokens: &[Vec<f32>], prompt: usize, what: &str) {
    let sequence = Sequence::new(rig, layer, tokens).read(rig, layer, prompt, usize::MAX).finish(rig, layer);
    assert_close(&sequence.outputs(), &layer.reference(tokens), if rig.is_gpu() { 1e-3 } else { 1e-5 }, what);
}

fn matches_its_definition(rig: &Rig) {
    for (key_heads, value_heads, prompt, silu_gate) in [(2, 6, 45, false), (3, 3, 0, true), (1, 7, 32, false)] {
        let mut layer = GdnLayer::new(rig, key_heads, value_heads);
        layer.silu_gate = silu_gate;
        let tokens = random_tokens(rig, &layer, prompt + 20);
        check(rig, &layer, &tokens, prompt, &format!("{key_heads} and {value_heads} heads"));
    }
}

fn holds_for_tiny_huge_and_repeated_inputs(rig: &Rig) {
    let mut layer = GdnLayer::new(rig, 1, 2);
    check(rig, &layer, &vec![random_tokens(rig, &layer, 1).concat(); 70], 66, "one token repeated");
    for rms in [1e-3, 300.0] {
        layer.rms = rms;
        check(rig, &layer, &random_tokens(rig, &layer, 40), 36, &format!("inputs of {rms}"));
    }
}

fn prompt_cuts_change_no_byte(rig: &Rig) {
    check_prompt_cuts(rig, &GdnLayer::new(rig, 2, 4), 77, &[1, 7, 16, 35, 64]);
}

fn long_prompts_change_no_byte(rig: &Rig) {
    check_prompt_cuts(rig, &GdnLayer::new(rig, 1, 1), 4200, &[1229]);
}

fn windows_and_rejections_change_no_byte(rig: &Rig) {
    check_generated_windows(rig, &GdnLayer::new(rig, 1, 2));
}
