//! Block decoders and packs against the values that ggml gives random blocks.

use strata_kernels::matmul::PackedMatrix;
use strata_kernels::{Format, pack};
use strata_model::gguf::Gguf;
use strata_tests::fixture;

#[test]
fn every_format_decodes_and_packs_to_the_values_of_ggml() {
    let file = Gguf::open(fixture("conformance/blocks/blocks.gguf")).unwrap();
    // The expected values are themselves read as F32.
    for format in Format::ALL.into_iter().filter(|&format| format != Format::F32) {
        let tensor = file.tensor(format.name()).unwrap();
        let expected = file.tensor(&format!("{format}.expected")).unwrap().to_floats();
        assert_eq!(tensor.format(), format);
        let blocks: Vec<u8> = (0..tensor.outputs()).flat_map(|row| tensor.row(row)).copied().collect();

        let mut actual = vec![f32::NAN; expected.len()];
        format.decode(&blocks, &mut actual);
        let bits = |values: &[f32]| values.iter().map(|value| value.to_bits()).collect::<Vec<_>>();
        assert!(bits(&actual) == bits(&expected), "{format} decodes to other bits");

        // A pack may change the sign of a zero.
        let matrix = PackedMatrix::new(format, tensor.inputs(), &blocks);
        for (row, actual) in actual.chunks_mut(tensor.inputs()).enumerate() {
            actual.fill(f32::NAN);
            pack::unpack_row(format, matrix.bytes(), row, actual);
        }
        assert!(actual == expected, "{format} packs to other values");
    }
}
