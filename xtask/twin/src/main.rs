//! `cargo xtask twin`.

fn main() -> anyhow::Result<()> {
    <strata_twin::Twin as clap::Parser>::parse().write()
}
