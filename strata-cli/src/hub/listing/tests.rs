use super::*;

fn quant(quant: &str) -> Pick {
    Pick::Quant(quant.into())
}

fn listing<'a>(paths: &[&'a str]) -> Listing<'a> {
    Listing::new("o/r", paths.iter().copied())
}

const PATHS: [&str; 6] = [
    "README.md",
    "mmproj-m-Q4_K_XL.gguf",
    "m-IQ2_XS.gguf",
    "m-UD-IQ2_XS.gguf",
    "Q4_K_XL/m-Q4_K_XL-00002-of-00002.gguf",
    "Q4_K_XL/m-Q4_K_XL-00001-of-00002.gguf",
];

#[test]
fn a_quantisation_file_or_folder_picks_its_shards_in_order() {
    for pick in [quant("q4_k_xl"), Pick::Path(PATHS[4].into()), Pick::Path("Q4_K_XL".into())] {
        assert_eq!(listing(&PATHS).model(&pick).unwrap(), [PATHS[5], PATHS[4]]);
        assert!(listing(&PATHS[..5]).model(&pick).unwrap_err().to_string().contains("1 of the 2 shards"));
    }
    assert!(listing(&PATHS).model(&quant("k_xl")).is_err());
    assert!(listing(&PATHS).model(&Pick::Path(PATHS[1].into())).unwrap_err().to_string().contains("no model"));
    let both = ["m.gguf", "m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "m.safetensors"];
    assert_eq!(listing(&both).model(&Pick::Only).unwrap(), ["m.gguf"]);
}

#[test]
fn an_ambiguous_name_offers_choices_that_work() {
    let message = listing(&PATHS).model(&quant("iq2_xs")).unwrap_err().to_string();
    assert_eq!(message, "choose one of o/r:q4_k_xl, o/r:m-iq2_xs, o/r:ud-iq2_xs");
    assert_eq!(listing(&PATHS).model(&quant("m-iq2_xs")).unwrap(), [PATHS[2]]);

    let nested = listing(&["m-Q8_0.gguf", "old/m-Q8_0.gguf"]);
    let picked: Vec<_> = nested.quants().iter().map(|label| nested.model(&quant(label)).unwrap()).collect();
    assert_eq!(picked, [["m-Q8_0.gguf"], ["old/m-Q8_0.gguf"]]);
}

#[test]
fn no_other_kind_of_file_is_taken_for_a_model() {
    let others = "dflash-m-Q8_0 m-DFlash2-Q8_0 eagle3-m-Q8_0 dspark/m-Q8_0 m-LoRA-Q8_0 m-draft-Q8_0 MTP/m-MTP-Q8_0 \
                  mtp-m-Q8_0 m-mmproj-Q8_0 imatrix-Q8_0 ple-m-Q8_0";
    for other in others.split(' ') {
        let other = format!("{other}.gguf");
        let listing = listing(&[&other, "m-MTP-Q4_0.gguf"]);
        assert_eq!(listing.model(&Pick::Only).unwrap(), ["m-MTP-Q4_0.gguf"], "{other}");
        assert!(listing.model(&quant("q8_0")).unwrap_err().to_string().ends_with("o/r:q4_0"), "{other}");
    }
}

#[test]
fn companions_follow_the_models_name_and_then_precision() {
    let listing = listing(&[
        "mmproj-base-Q8_0.gguf",
        "mmproj-base-F16.gguf",
        "mmproj-tuned-base-F32.gguf",
        "mtp-base-BF16.gguf",
        "mtp-base-Q8_0.gguf",
        "MTP/mtp-base-shared-Q8_0.gguf",
    ]);
    assert_eq!(listing.companion("base-Q8_0.gguf", FileKind::Tower), ["mmproj-base-F16.gguf"]);
    assert_eq!(listing.companion("tuned-base-Q8_0.gguf", FileKind::Tower), ["mmproj-tuned-base-F32.gguf"]);
    assert_eq!(listing.companion("base-BF16.gguf", FileKind::Draft), ["MTP/mtp-base-shared-Q8_0.gguf"]);
    assert!(listing.companion("model.safetensors", FileKind::Tower).is_empty());
}

/// A repository's name, its files, and what llama.cpp resolves in it: a tag, the first shard, the count of shards, the
/// tower, the draft layer, and three other kinds of drafter.
type RealRepo = (String, Vec<Vec<serde_json::Value>>, Vec<Plan>, Vec<String>);
type Plan = (String, String, usize, String, String, String, String, String);

/// The table in llama.cpp's test is JSON but for its braces and last commas.
fn real_repos() -> Vec<RealRepo> {
    let source = std::env::var("LLAMA_CPP_DIR").expect("LLAMA_CPP_DIR is not set");
    let source = std::fs::read_to_string(format!("{source}/tests/test-model-resolution.cpp")).unwrap();
    let table = source.split_once("real_repos[] = ").unwrap().1.split_once("\n};").unwrap().0;
    let table: String = table.lines().map(str::trim).filter(|line| !line.starts_with("//")).collect();
    serde_json::from_str(&(table + "}").replace('{', "[").replace('}', "]").replace(",]", "]")).unwrap()
}

#[test]
#[ignore = "needs llama.cpp's source in LLAMA_CPP_DIR"]
fn real_listings_resolve_as_in_llama_cpp_or_name_the_choices() {
    let (repos, mut same, mut asked) = (real_repos(), 0, 0);
    for (repo, files, plans, _) in &repos {
        let expand = |file: &Vec<serde_json::Value>| match (file[0].as_str().unwrap(), file.get(1)) {
            (name, None) => vec![name.to_owned()],
            (stem, Some(count)) => {
                let count = count.as_u64().unwrap();
                (1..=count).map(|number| format!("{stem}-{number:05}-of-{count:05}.gguf")).collect()
            }
        };
        let paths: Vec<_> = files.iter().flat_map(expand).collect();
        let listing = Listing::new(repo, paths.iter().map(String::as_str));
        let offered: Vec<_> = listing.quants().iter().map(|label| listing.model(&quant(label)).unwrap()[0]).collect();
        for (tag, first, shards, tower, draft, dflash, eagle3, dspark) in plans {
            for other in [tower, draft, dflash, eagle3, dspark] {
                assert!(!offered.contains(&&**other), "{repo} offers {other}");
            }
            let pick = if tag.is_empty() { Pick::Only } else { quant(&tag.to_lowercase()) };
            match listing.model(&pick) {
                Ok(model) if (model[0], model.len()) == (&**first, *shards) => same += 1,
                // llama.cpp falls back on nothing, or on a file of another kind.
                Ok(model) => assert!(!offered.contains(&&**first), "{repo}:{tag} gives {model:?}, not {first}"),
                Err(error) => {
                    assert!(offered.is_empty() || error.to_string().contains(&listing.choices()), "{error}");
                    asked += 1;
                }
            }
            for (theirs, kind) in [(tower, FileKind::Tower), (draft, FileKind::Draft)] {
                if !theirs.is_empty() && offered.contains(&&**first) {
                    assert!(!listing.companion(first, kind).is_empty(), "{repo}:{tag} lacks {theirs}");
                }
            }
        }
        for model in offered {
            let [draft, tower] = [FileKind::Draft, FileKind::Tower].map(|kind| listing.companion(model, kind));
            println!("{repo}: {model} {draft:?} {tower:?}");
        }
    }
    println!("{} repositories: {same} names resolve as in llama.cpp, and {asked} get a message", repos.len());
    assert!(repos.len() >= 172 && same > asked);
}
