//! Sets the forecast against what was measured, and keeps the manual's tables of it true.

use super::*;
use crate::hub::catalog::CATALOG;

const GIB: usize = 1 << 30;

/// The machine of the measurements, with so much of its card. Six of its virtual CPUs do the work of three cores.
fn h100(code: u32, multiprocessors: u32, gibibytes: usize) -> Pc {
    let (architecture, clock_hertz, bandwidth, memory) = (90, 1.98e9, 3352e9, gibibytes * GIB);
    let gpu = GpuInfo { architecture, multiprocessors, clock_hertz, memory, bandwidth, ..GpuInfo::default() };
    let cpu = Peaks { bytes: 148e9, float_operations: 1.95e12, integer_operations: 7.34e12 };
    let card = Some(Card { gpu, code, link_rate: 41e9 });
    Pc { card, cpu, cores: 3, has_avx512: true, ram_bytes: 128 << 30, disk_rate: 2e9 }
}

/// A card that drives a desktop, beside eight cores with AVX2 and 64 GB of RAM. Rates are in GB/s.
fn gaming_pc(name: &str, (code, multiprocessors, megahertz): (u32, u32, f64), gibibytes: usize, rates: [f64; 3]) -> Pc {
    let [bandwidth, link_rate, ram_rate] = rates.map(|rate| 1e9 * rate);
    let (name, clock_hertz, memory) = (format!("GeForce {name}"), 1e6 * megahertz, gibibytes * GIB);
    let gpu = GpuInfo { name, architecture: code, multiprocessors, clock_hertz, memory, ..GpuInfo::default() };
    let card = Some(Card { gpu: GpuInfo { bandwidth, has_desktop: true, ..gpu }, code, link_rate });
    let cpu = Peaks { bytes: ram_rate, float_operations: 1e12, integer_operations: 2e12 };
    Pc { card, cpu, cores: 8, has_avx512: false, ram_bytes: 62 << 30, disk_rate: 2e9 }
}

fn rtx_5070() -> Pc {
    gaming_pc("RTX 5070", (120, 48, 2512.0), 12, [672.0, 50.0, 70.0])
}

fn forecast(pc: &Pc, name: &str) -> Option<Forecast> {
    pc.forecast(CATALOG.iter().find(|entry| entry.name() == name).unwrap(), PROMPT_TOKENS)
}

fn assert_in_manual(table: &str) {
    let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/forecast.md")).unwrap();
    assert!(manual.contains(table), "docs/forecast.md should hold:\n{table}");
}

#[test]
fn the_forecast_is_near_what_was_measured() {
    let mut table = String::new();
    for (set_up, pc, decode, prompt_tokens, prefill) in [
        ("The whole H100", h100(90, 132, 80), 619.0, 32_768.0, 24_989.0),
        ("64 multiprocessors", h100(90, 64, 80), 488.0, 32_768.0, 15_619.0),
        ("The sm_86 code on 48", h100(86, 48, 80), 379.0, 16_384.0, 8465.0),
        ("The whole H100 in 12 GiB", h100(90, 132, 12), 278.0, 4096.0, 6491.0),
    ] {
        let forecast = pc.forecast(&CATALOG[0], prompt_tokens).unwrap();
        table += &format!("| {set_up} | {prompt_tokens} |");
        for (forecast, measured) in [(forecast.decode, decode), (forecast.prefill, prefill)] {
            let error = 100.0 * (forecast / measured - 1.0);
            assert!(error.abs() < 15.0, "{set_up}: {forecast} against {measured}");
            table += &format!(" {measured:.0} | {error:+.0}% |");
        }
        table += "\n";
    }
    assert_in_manual(&table);
}

#[test]
fn the_manual_has_the_forecast_for_gaming_cards() {
    let mut table = String::new();
    for pc in [
        gaming_pc("RTX 2080 Ti", (75, 68, 1545.0), 11, [616.0, 12.0, 40.0]),
        gaming_pc("RTX 3060", (86, 28, 1777.0), 12, [360.0, 25.0, 40.0]),
        gaming_pc("RTX 4060 Ti", (89, 34, 2535.0), 16, [288.0, 12.0, 70.0]),
        rtx_5070(),
    ] {
        let Card { gpu, link_rate, .. } = pc.card.as_ref().unwrap();
        let (name, memory) = (gpu.name.trim_start_matches("GeForce "), gpu.memory / GIB);
        table += &format!("| {name}, {memory} GB | {:.0} | {:.0} |", link_rate / 1e9, pc.cpu.bytes / 1e9);
        for name in ["flash-next:q2_0", "flash-next:iq3_s"] {
            let Forecast { decode, prefill } = forecast(&pc, name).unwrap();
            table += &format!(" {} | {} |", rounded(decode), rounded(prefill));
        }
        table += "\n";
    }
    assert_in_manual(&table);
}

#[test]
fn less_of_anything_is_slower() {
    let weakenings: [fn(&mut Pc); 6] = [
        |pc| pc.card.as_mut().unwrap().gpu.memory = 8 * GIB,
        |pc| pc.card.as_mut().unwrap().gpu.bandwidth /= 2.0,
        |pc| pc.card.as_mut().unwrap().link_rate /= 4.0,
        |pc| pc.card.as_mut().unwrap().code = 75,
        |pc| pc.ram_bytes = 16 << 30,
        |pc| pc.card = None,
    ];
    let whole = forecast(&rtx_5070(), "flash-next:q2_0").unwrap();
    for (index, weaken) in weakenings.into_iter().enumerate() {
        let mut pc = rtx_5070();
        weaken(&mut pc);
        let less = forecast(&pc, "flash-next:q2_0").unwrap();
        assert!(less.decode < whole.decode && less.prefill <= whole.prefill, "{index}: {less:?} against {whole:?}");
    }
}

#[test]
fn every_file_that_fits_has_a_forecast() {
    for entry in &CATALOG {
        let Forecast { decode, prefill } = rtx_5070().forecast(entry, PROMPT_TOKENS).unwrap();
        assert!((1.0..1e3).contains(&decode) && (10.0..1e5).contains(&prefill), "{}", entry.name());
        assert!(Pc { card: None, ram_bytes: 2 << 30, ..rtx_5070() }.forecast(entry, PROMPT_TOKENS).is_none());
    }
}
