//! The vision tower against its reference, and the finding of its file.

use strata_model::{Model, Pixels, Vision};
use strata_runtime::runner::DeviceChoice;
use strata_tests::{Tolerance, fixture, read_npy};

use crate::kit::*;

const TOWER: &str = "conformance/qwen4exp-mmproj.gguf";

on_each_device!(the_tower_matches_its_reference);

fn pixels(name: &str) -> Pixels {
    Pixels::decode(&std::fs::read(fixture(name)).unwrap(), Pixels::MOST).unwrap()
}

fn the_tower_matches_its_reference(device: DeviceChoice) {
    let mut runner = load(QWEN4EXP, device);
    let picture = pixels("conformance/vision.resized.png");
    let rows = runner.encode(&picture).unwrap();
    let exact = Tolerance { median: 1e-4, p90: 1e-4, worst: 1e-4 };
    let tolerance = if runner.info().gpu.is_some() { Tolerance::F16 } else { exact };
    tolerance.check("the tower", &rows, &read_npy(&fixture("conformance/vision.rows.npy")), runner.model().width);
    assert_eq!(runner.encode(&picture).unwrap(), rows);
}

#[test]
fn resizing_is_within_two_levels_of_the_reference() {
    let (actual, expected) = (pixels("conformance/vision.png"), pixels("conformance/vision.resized.png"));
    assert_eq!((actual.rows(), actual.columns()), (7, 10));
    let differences = actual.bytes().iter().zip(expected.bytes()).map(|(actual, &expected)| actual.abs_diff(expected));
    let largest = differences.max().unwrap();
    assert!(largest <= 2, "a level is off by {largest}");
}

#[test]
fn only_a_fitting_tower_is_taken() {
    let other = Model::open(fixture("conformance/qwen35.gguf")).unwrap();
    assert!(other.vision.is_none());
    let refusal = other.with_vision(fixture(TOWER)).unwrap_err().to_string();
    assert!(refusal.contains("qwen4exp-mmproj.gguf") && refusal.contains("width 96"), "{refusal}");
    let refusal = Vision::open(fixture("conformance/qwen35.gguf")).unwrap_err().to_string();
    assert!(refusal.contains("not a vision tower"), "{refusal}");

    let mut blind = load("conformance/qwen35.gguf", DeviceChoice::Cpu);
    assert!(blind.encode(&pixels("conformance/vision.png")).unwrap_err().to_string().contains("no vision tower"));
}
