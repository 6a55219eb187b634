//! The query parameters of a create, an update or a patch.

use http::header::USER_AGENT;
use keelson_patch::managed;
use keelson_primitives::{FieldErrors, Status};

use crate::call::Call;
use crate::wire::media;

const MAX_MANAGER_BYTES: usize = 128;

/// What happens to unknown and duplicate fields.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FieldValidation {
    Ignore,
    Warn,
    Strict,
}

/// Checked options.
pub struct WriteOptions {
    pub dry_run: bool,
    pub manager: String,
    pub field_validation: FieldValidation,
}

impl WriteOptions {
    /// `kind` names the options in errors. `errors` has the faults that only this verb can have.
    pub fn parse(call: &Call<'_>, kind: &str, mut errors: FieldErrors) -> Result<Self, Status> {
        let manager = call.query.text("fieldManager");
        if manager.len() > MAX_MANAGER_BYTES {
            errors.too_long("fieldManager", MAX_MANAGER_BYTES);
        }
        if let Some((at, unprintable)) = manager.char_indices().find(|(_, c)| c.is_control()) {
            errors.invalid("fieldManager", manager, format!("invalid character {unprintable:?} (at position {at})"));
        }
        let dry_run = is_dry_run(&call.query.all("dryRun").collect::<Vec<_>>(), &mut errors);
        let field_validation = match call.query.text("fieldValidation") {
            "Ignore" => FieldValidation::Ignore,
            "" | "Warn" => FieldValidation::Warn,
            "Strict" => FieldValidation::Strict,
            other => {
                errors.not_supported("fieldValidation", other, &["", "Ignore", "Strict", "Warn"]);
                FieldValidation::Warn
            }
        };
        errors.into_result().map_err(|errors| Status::invalid(&format!("{kind}.meta.k8s.io"), "", errors))?;
        let manager = match manager {
            "" => managed::manager_from_user_agent(media::header(call.headers, USER_AGENT)),
            named => named.to_owned(),
        };
        Ok(Self { dry_run, manager, field_validation })
    }
}

pub fn is_dry_run(values: &[&str], errors: &mut FieldErrors) -> bool {
    if values.iter().any(|value| *value != "All") {
        errors.not_supported("dryRun", values, &["All"]);
    }
    !values.is_empty()
}
