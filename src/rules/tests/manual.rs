//! The manual's examples must load, and it must list every function.

use super::*;

const MANUAL: &str = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/sync-config.md"));

fn blocks(language: &str) -> Vec<&'static str> {
    MANUAL.split("```").skip(1).step_by(2).filter_map(|block| block.strip_prefix(language)).collect()
}

#[test]
fn every_example_compiles_without_a_warning() {
    let queries = blocks("sql").into_iter().flat_map(|block| block.split("\n\n")).map(|query| stream(&[query]));
    let configs: Vec<_> = blocks("yaml").into_iter().map(str::to_owned).chain(queries).collect();
    assert!(configs.len() > 5);
    for config in configs {
        assert_eq!(compiled(&config).warnings(), [], "{config}");
    }
}

#[test]
fn every_function_is_listed() {
    for (name, ..) in expr::FUNCTIONS {
        assert!(MANUAL.contains(&format!("`{name}(")), "{name}");
    }
}
