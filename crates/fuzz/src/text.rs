//! The small languages inside strings.

use keelson_primitives::{FieldSelector, Quantity, Selector, time};
use keelson_runtime::Reference;

use crate::{Target, texts};

pub const QUANTITY: Target = Target {
    name: "quantity",
    seeds: || texts(&["1500m", "-0.5Gi", "12e-3", "9223372036854775807", "+.1n", "8Ei"]),
    check: |input| {
        let Ok(quantity) = Quantity::parse(&String::from_utf8_lossy(input)) else { return };
        let canonical = quantity.to_string();
        assert_eq!(Quantity::parse(&canonical).expect("canonical text").milli_value(), quantity.milli_value());
    },
};

pub const LABEL_SELECTOR: Target = Target {
    name: "label-selector",
    seeds: || texts(&["a=b,c!=d,!e", "example.com/a in (b, c),d notin (e),f>1,g"]),
    check: |input| {
        let Ok(selector) = Selector::parse(&String::from_utf8_lossy(input)) else { return };
        let text = selector.to_string();
        assert_eq!(
            Selector::parse(&text).expect("printed selector").requirements().len(),
            selector.requirements().len()
        );
    },
};

pub const FIELD_SELECTOR: Target = Target {
    name: "field-selector",
    seeds: || texts(&["metadata.name=a,spec.nodeName!=b", r"a==b\,c\=d\\"]),
    check: |input| drop(FieldSelector::parse(&String::from_utf8_lossy(input))),
};

pub const TIME: Target = Target {
    name: "time",
    seeds: || texts(&["2026-01-02T03:04:05Z", "1969-12-31T23:59:59.123456789+05:30"]),
    check: |input| {
        if let Some(moment) = time::parse(&String::from_utf8_lossy(input)) {
            assert!(time::format(moment).ends_with('Z'));
        }
    },
};

pub const CRON: Target = Target {
    name: "cron",
    seeds: || texts(&["*/5 1-3,7 ? JAN-mar sun", "@every 1h30m", "@daily", "TZ=Europe/Paris 0 0 30 2 *"]),
    check: |input| {
        let Ok(schedule) = keelson_rules::Schedule::parse(&String::from_utf8_lossy(input), None) else { return };
        let start = time::parse("2026-01-02T03:04:05Z").expect("a time");
        assert!(schedule.next_after(start).is_none_or(|next| next > start));
    },
};

pub const IMAGE_REFERENCE: Target = Target {
    name: "image-reference",
    seeds: || texts(&["nginx", "[::1]:5000/a/b_c:1.0", &format!("localhost/a:b@sha256:{}", "0".repeat(64))]),
    check: |input| {
        let Ok(reference) = Reference::parse(&String::from_utf8_lossy(input)) else { return };
        assert!(!reference.registry().is_empty() && !reference.repository().contains(".."));
    },
};
