//! How many seats a request is worth.

use keelson_auth::Access;

use crate::wire::query::Query;

const BYTES_PER_SEAT: usize = 100_000;

/// One, unless the request goes through a collection, whose objects and bytes `stored` counts.
pub fn seats(access: &Access<'_>, query: &str, stored: impl FnOnce() -> (usize, usize)) -> u32 {
    if !matches!(access.verb, "list" | "watch" | "deletecollection") || !access.name.is_empty() {
        return 1;
    }
    let query = Query::parse(query);
    let any_version = matches!(query.text("resourceVersion"), "" | "0");
    if access.verb == "watch" && !query.optional_flag("sendInitialEvents").unwrap_or(any_version) {
        return 1;
    }
    let (count, bytes) = stored();
    // A selector may have to look at everything to fill one page.
    let stops_early = access.verb == "list"
        && query.text("resourceVersion") != "0"
        && query.text("fieldSelector").is_empty()
        && query.text("labelSelector").is_empty();
    let limit = query.text("limit").parse().ok().filter(|limit| *limit > 0 && stops_early);
    let bytes = limit.map_or(bytes, |limit: usize| bytes / count.max(1) * limit.min(count));
    bytes.div_ceil(BYTES_PER_SEAT).clamp(1, u16::MAX.into()) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seats_follow_the_bytes_that_are_read() {
        #[rustfmt::skip]
        let cases = [
            ("get",   "",                                         1),
            ("list",  "",                                         50),
            ("list",  "limit=100",                                5),
            ("list",  "limit=100&resourceVersion=0",              50),
            ("list",  "limit=100&labelSelector=a",                50),
            ("watch", "",                                         50),
            ("watch", "resourceVersion=7",                        1),
            ("watch", "resourceVersion=7&sendInitialEvents=true", 50),
        ];
        for (verb, query, expected) in cases {
            assert_eq!(
                seats(&Access { verb, ..Access::default() }, query, || (1000, 5_000_000)),
                expected,
                "{verb} {query}"
            );
        }
    }
}
