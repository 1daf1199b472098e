//! Prints what a model is made of: `cargo run -p strata-model --example describe -- MODEL`.

use strata_model::Model;
use strata_model::layers::{Ffn, Mixer};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = Model::open(std::env::args().nth(1).ok_or("give the path of a model")?)?;
    println!("{}: {}, width {}, {} tokens", model.name, model.architecture, model.width, model.vocabulary);
    for (index, layer) in model.layers.iter().enumerate() {
        let mixer = match &layer.mixer {
            Mixer::Gdn(gdn) => format!("a gated delta net of {} heads", gdn.value_heads),
            Mixer::Attention(attention) => format!("attention of {} heads", attention.heads),
        };
        let ffn = match &layer.ffn {
            Ffn::Dense(ffn) => format!("{} hidden values in {}", ffn.up.outputs(), ffn.up.format()),
            Ffn::Moe(moe) => format!("{} of {} experts in {}", moe.active, moe.count, moe.formats[0]),
        };
        println!("layer {index}: {mixer}, then {ffn}");
    }
    if let Some(path) = &model.draft_file {
        println!("draft layer: {}", path.display());
    }
    Ok(())
}
