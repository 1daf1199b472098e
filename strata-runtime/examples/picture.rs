//! Runs a vision tower alone, and says how long each step takes.
//!
//! `cargo run --release -p strata-runtime --example picture -- MMPROJ.gguf PICTURE`

use std::error::Error;
use std::time::Instant;

use strata_kernels::Device;
use strata_model::{Pixels, Vision};
use strata_runtime::runner::Tower;

fn timed<T>(what: &str, step: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = step();
    println!("{what}: {:.1} ms", start.elapsed().as_secs_f64() * 1e3);
    result
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, tower, picture] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("give an mmproj file and a picture".into());
    };
    let (vision, file) = (Vision::open(tower)?, std::fs::read(picture)?);
    let device = Device::cuda(0).or_else(|_| Device::cpu(0))?;
    let tower = timed("packing the weights", || Tower::load(&vision, &device))?;
    let pixels = timed("decoding and resizing", || Pixels::decode(&file, Pixels::USUAL))?;
    let first = timed("the tower, cold", || tower.encode(&pixels))?;
    let rows = timed("the tower", || tower.encode(&pixels))?;
    assert!(rows == first && rows.iter().all(|value| value.is_finite()));
    println!("{} x {} cells of {} values", pixels.rows(), pixels.columns(), rows.len() / pixels.cells());
    Ok(())
}
