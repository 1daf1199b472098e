//! Plans a prompt chunk's misses from the machine's rates. It touches no device, so it can be tried on simulated ones.

/// A chunk that takes this share of the time that copying all missing experts does, does not wait to see which it needs.
const HIDING_SHARE: f64 = 0.9;
/// A chunk gains nothing from taking more than this many times that, and would only evict more experts.
const AMPLE_SHARE: f64 = 3.0;
/// Shorter chunks use a GPU less well, however fast its link.
const LEAST_AMPLE_ROWS: usize = 8192;
/// A gaming card's time for a row in a layer, which stands in until the first long chunk has been timed.
const USUAL_ROW_SECONDS: f64 = 4e-6;

/// What one of a layer's experts costs in a chunk, in seconds.
#[derive(Clone, Copy, Debug)]
pub(super) struct Prices {
    /// The link's time to copy it.
    pub copy: f64,
    /// The CPU's time to put it in pinned RAM for that, if it is not there.
    pub relay: f64,
    /// The CPU's time to compute it for one row, and for each further row.
    pub host: f64,
    pub host_row: f64,
}

/// An expert that a layer's rows chose and the GPU lacks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lack {
    pub expert: usize,
    pub rows: usize,
    pub is_pinned: bool,
}

impl Prices {
    pub fn on_host(&self, lack: &Lack) -> f64 {
        self.host + self.host_row * (lack.rows - 1) as f64
    }

    /// The CPU's part in sending an expert over the link.
    pub fn on_sending(&self, lack: &Lack) -> f64 {
        if lack.is_pinned { 0.0 } else { self.relay }
    }

    /// Sorts a layer's lacks, and says how many of the first the CPU computes, so that it and the link end soonest. Those
    /// have up to `most_rows` rows in all.
    pub fn share(&self, lacks: &mut [Lack], most_rows: usize) -> usize {
        let added = |lack: &Lack| self.on_host(lack) - self.on_sending(lack);
        lacks.sort_by(|a, b| added(a).total_cmp(&added(b)));
        let (mut cpu, mut rows) = (lacks.iter().map(|lack| self.on_sending(lack)).sum::<f64>(), 0);
        let mut best = (cpu.max(self.copy * lacks.len() as f64), 0);
        for (count, lack) in (1..).zip(lacks.iter()) {
            (cpu, rows) = (cpu + added(lack), rows + lack.rows);
            let time = cpu.max(self.copy * (lacks.len() - count) as f64);
            if rows <= most_rows && time < best.0 {
                best = (time, count);
            }
        }
        best.1
    }

    /// Whether a layer whose rows take the GPU so long should be sent all of its `missing` experts unasked.
    pub fn hides_link(&self, gpu_seconds: f64, missing: usize) -> bool {
        gpu_seconds >= HIDING_SHARE * self.copy * missing as f64
    }

    /// The length of the next chunk, of the rows that are `left`. A row takes the GPU so long in a layer, if that is known.
    pub fn chunk_rows(&self, row_seconds: Option<f64>, missing: usize, left: usize, most: usize) -> usize {
        let ample = |row: f64| ((AMPLE_SHARE * self.copy * missing as f64 / row) as usize).max(LEAST_AMPLE_ROWS);
        let even = left.div_ceil(left.div_ceil(row_seconds.map_or(most, ample).min(most)).max(1));
        // A short last chunk waits for the link. Even ones are better only if none of them does.
        if self.hides_link(row_seconds.unwrap_or(USUAL_ROW_SECONDS) * even as f64, missing) { even } else { most }
    }
}
