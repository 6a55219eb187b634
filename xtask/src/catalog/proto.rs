//! Reads field numbers from a `generated.proto`. Go's struct tags repeat them, but not always correctly.

use std::collections::BTreeMap;

/// The field numbers of each message, in the order of the Go struct's fields.
pub fn numbers(source: &str) -> BTreeMap<String, Vec<u32>> {
    let mut messages = BTreeMap::new();
    let mut lines = source.lines();
    while let Some(line) = lines.next() {
        let Some(name) = line.strip_prefix("message ").and_then(|rest| rest.strip_suffix(" {")) else { continue };
        let body = lines.by_ref().take_while(|line| *line != "}").filter(|line| !line.trim_start().starts_with("//"));
        let numbers = body.filter_map(|line| line.strip_suffix(';')?.rsplit_once(" = ")?.1.parse().ok());
        messages.insert(name.to_owned(), numbers.collect());
    }
    messages
}
