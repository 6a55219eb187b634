//! The answer to an apply that would change fields which others manage.

use keelson_primitives::Status;

use super::entries::{Entry, Operation};

/// The fields of one manager that an apply would change.
pub(super) struct Conflict<'a> {
    pub entry: &'a Entry,
    pub paths: Vec<String>,
}

impl Conflict<'_> {
    fn manager(&self) -> String {
        let Entry { manager, operation, api_version, subresource, .. } = self.entry;
        let mut text = format!("{manager:?}");
        if !subresource.is_empty() {
            text += &format!(" with subresource {subresource:?}");
        }
        if *operation == Operation::Update {
            text += &format!(" using {api_version}");
        }
        text
    }
}

/// 409, with a cause for each field. kubectl and other tools parse these words.
pub(super) fn refusal(mut conflicts: Vec<Conflict<'_>>) -> Status {
    conflicts.sort_by_key(|conflict| conflict.entry.identity());
    let count: usize = conflicts.iter().map(|conflict| conflict.paths.len()).sum();
    let message = match &conflicts[..] {
        [only] if count == 1 => {
            format!("Apply failed with 1 conflict: conflict with {}: {}", only.manager(), only.paths[0])
        }
        _ => {
            let listing = |conflict: &Conflict| {
                format!("conflicts with {}:\n- {}", conflict.manager(), conflict.paths.join("\n- "))
            };
            let listings: Vec<_> = conflicts.iter().map(listing).collect();
            format!("Apply failed with {count} conflicts: {}", listings.join("\n"))
        }
    };
    let mut status = Status::from_code(409, message);
    for conflict in &conflicts {
        for path in &conflict.paths {
            status = status.with_cause("FieldManagerConflict", format!("conflict with {}", conflict.manager()), path);
        }
    }
    status
}
