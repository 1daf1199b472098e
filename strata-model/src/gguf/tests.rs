//! Property tests: what is written is read back, and damage is refused without a panic or a large allocation.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use strata_kernels::Format;

use super::*;

fn value() -> impl Strategy<Value = Value> {
    fn one_or_many<T: Into<Value> + std::fmt::Debug + 'static>(
        one: impl Strategy<Value = T> + Clone + 'static,
    ) -> BoxedStrategy<Value> {
        let many = prop::collection::vec(one.clone(), 0..4);
        let nested = prop::collection::vec(many.clone(), 0..3);
        prop_oneof![one.prop_map(Into::into), many.prop_map(Into::into), nested.prop_map(Into::into)].boxed()
    }
    let text = prop::collection::vec(any::<char>(), 0..9).prop_map(String::from_iter).boxed();
    prop::strategy::Union::new([
        one_or_many(any::<u8>()),
        one_or_many(any::<i8>()),
        one_or_many(any::<u16>()),
        one_or_many(any::<i16>()),
        one_or_many(any::<u32>()),
        one_or_many(any::<i32>()),
        one_or_many(any::<u64>()),
        one_or_many(any::<i64>()),
        one_or_many(-1e9_f32..1e9),
        one_or_many(-1e99..1e99),
        one_or_many(any::<bool>()),
        one_or_many(text),
    ])
}

/// Values, and tensors given by their format, blocks in a row and rows.
type Contents = (Vec<Value>, Vec<(Format, usize, usize)>);

fn contents() -> impl Strategy<Value = Contents> {
    let tensor = (prop::sample::select(Format::ALL.to_vec()), 1..3_usize, 1..4_usize);
    (prop::collection::vec(value(), 0..6), prop::collection::vec(tensor, 1..4))
}

/// Writes a file in which every byte of tensor `i` is `i`.
fn write((values, tensors): &Contents) -> (tempfile::TempPath, Metadata) {
    let mut metadata = Metadata::default();
    values.iter().enumerate().for_each(|(index, value)| metadata.set(format!("key.{index}"), value.clone()));
    let mut writer = Writer::new(metadata.clone());
    for (index, &(format, blocks, rows)) in tensors.iter().enumerate() {
        let shape = [blocks * format.block_weights(), rows];
        writer.tensor(&format!("tensor.{index}"), format, &shape, move |_, bytes| bytes.fill(index as u8));
    }
    let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    writer.write(&file).unwrap();
    (file, metadata)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_written_file_reads_back(contents in contents()) {
        let (file, metadata) = write(&contents);
        let gguf = Gguf::open(&file).unwrap();
        prop_assert_eq!(&gguf.metadata, &metadata);
        for (index, &(format, blocks, rows)) in contents.1.iter().enumerate() {
            let tensor = gguf.tensor(&format!("tensor.{index}")).unwrap();
            prop_assert_eq!((tensor.format(), tensor.shape()), (format, &[blocks * format.block_weights(), rows][..]));
            prop_assert_eq!(tensor.row(rows - 1), vec![index as u8; blocks * format.block_bytes()]);
        }
    }

    #[test]
    fn a_truncated_file_is_refused(contents in contents(), cut in any::<prop::sample::Index>()) {
        let (file, _) = write(&contents);
        // The last 31 bytes may be padding.
        let bytes = std::fs::read(&file).unwrap();
        std::fs::write(&file, &bytes[..cut.index(bytes.len() - 31)]).unwrap();
        prop_assert!(Gguf::open(&file).is_err());
    }

    #[test]
    fn a_header_asks_for_more_until_it_is_whole(contents in contents()) {
        let (file, metadata) = write(&contents);
        let bytes = std::fs::read(&file).unwrap();
        let header = (0..bytes.len()).find_map(|length| Header::parse(&bytes[..length]).unwrap()).unwrap();
        prop_assert_eq!(header.metadata, metadata);
        for (index, tensor) in header.tensors.iter().enumerate() {
            prop_assert_eq!((tensor.format(), bytes[tensor.offset]), (Some(contents.1[index].0), index as u8));
        }
    }

    #[test]
    fn a_damaged_file_is_refused_or_stays_within_itself(
        contents in contents(),
        damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
    ) {
        let (file, _) = write(&contents);
        let mut bytes = std::fs::read(&file).unwrap();
        let header = bytes.len().min(400);
        damage.iter().for_each(|(place, byte)| bytes[place.index(header)] = *byte);
        std::fs::write(&file, &bytes).unwrap();
        for tensor in Gguf::open(&file).map_or(Vec::new(), |gguf| gguf.tensors) {
            prop_assert!(tensor.bytes() < bytes.len());
            prop_assert_eq!(tensor.row(tensor.outputs() - 1).len(), tensor.row_bytes());
        }
    }
}

#[test]
fn impossible_counts_offsets_and_types_are_named() {
    let (file, _) = write(&(vec![vec![7_u8].into()], vec![(Format::Q8_0, 1, 1)]));
    let original = std::fs::read(&file).unwrap();
    let (array_length, tensor_axes, huge) = (45, 74, u64::MAX.to_le_bytes());
    for (offset, patch, words) in [
        (8, &huge[..], "claims 18446744073709551615 tensors"),
        (16, &huge, "claims 18446744073709551615 keys"),
        (24, &huge, "header is cut short"),
        (array_length, &huge, "claims 18446744073709551615 values"),
        (tensor_axes + 8, &huge, "tensor.0 lies beyond"),
        (tensor_axes + 16, &[99], "storage type 99, which is not supported"),
        (tensor_axes + 20, &huge, "tensor.0 lies beyond"),
    ] {
        let mut bytes = original.clone();
        bytes[offset..offset + patch.len()].copy_from_slice(patch);
        std::fs::write(&file, bytes).unwrap();
        let message = Gguf::open(&file).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}
