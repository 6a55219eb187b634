//! Fuzz targets for the parsers. Each takes any bytes, must not panic, and checks what must hold if they parse.

mod codecs;
mod confinement;
mod custom;
mod images;
mod patches;
mod request;
mod spdy;
mod text;

/// A parser, and inputs from which to explore it.
pub struct Target {
    pub name: &'static str,
    pub seeds: fn() -> Vec<Vec<u8>>,
    pub check: fn(&[u8]),
}

/// Every target.
pub const TARGETS: &[Target] = &[
    codecs::JSON,
    codecs::PROTOBUF,
    codecs::YAML,
    confinement::ACCOUNTS,
    confinement::SECCOMP,
    custom::EXPRESSION,
    custom::SCHEMA,
    images::DOCUMENTS,
    images::LAYER,
    patches::JSON_PATCH,
    patches::STRATEGIC_PATCH,
    request::REQUEST,
    spdy::SPDY,
    text::CRON,
    text::FIELD_SELECTOR,
    text::IMAGE_REFERENCE,
    text::LABEL_SELECTOR,
    text::QUANTITY,
    text::TIME,
];

/// An object with most kinds of field: maps, keyed lists, quantities, times and int-or-strings.
const POD: &str = r#"{"apiVersion":"v1","kind":"Pod",
"metadata":{"name":"a","labels":{"app":"a"},"finalizers":["a.b/c"],"creationTimestamp":"2026-01-02T03:04:05Z"},
"spec":{"containers":[{"name":"a","image":"a","ports":[{"containerPort":80}],"resources":{"limits":{"cpu":"1.5"}},
"readinessProbe":{"httpGet":{"port":"http"}}}],"volumes":[{"name":"v","emptyDir":{}}],"hostNetwork":true}}"#;

fn texts(seeds: &[&str]) -> Vec<Vec<u8>> {
    seeds.iter().map(|seed| seed.as_bytes().to_vec()).collect()
}

#[cfg(test)]
mod tests {
    use super::TARGETS;

    fn damage(random: &mut fastrand::Rng, input: &mut Vec<u8>, other: &[u8]) {
        let at = random.usize(..=input.len());
        let end = input.len().min(at + random.usize(..4));
        let from = random.usize(..=other.len());
        let replacement = match random.u8(..4) {
            0 => Vec::new(),
            1 => vec![random.u8(..)],
            2 => vec![b"0-9.,\"[]{}* \n"[random.usize(..13)]; random.usize(1..30)],
            _ => other[from..other.len().min(from + random.usize(..20))].to_vec(),
        };
        input.splice(at..end, replacement);
    }

    /// A short seeded run, which keeps the targets working. Real fuzzing is `run`.
    #[test]
    fn every_target_holds_on_its_seeds_and_on_damaged_copies() {
        for target in TARGETS {
            let (seeds, mut random) = ((target.seeds)(), fastrand::Rng::with_seed(1));
            for round in 0..600 {
                let mut input = seeds[round % seeds.len()].clone();
                for _ in 0..(round / seeds.len()) % 4 {
                    let other = &seeds[random.usize(..seeds.len())];
                    damage(&mut random, &mut input, other);
                }
                let outcome = std::panic::catch_unwind(|| (target.check)(&input));
                assert!(outcome.is_ok(), "{} failed on \"{}\"", target.name, input.escape_ascii());
            }
        }
    }
}
