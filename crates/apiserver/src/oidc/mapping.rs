//! From the claims of a verified token to a user.

use std::collections::BTreeMap;

use keelson_auth::Identity;
use keelson_expressions::{Bindings, Budget, Program};
use serde_json::{Value, json};

const CREDENTIAL_ID: &str = "authentication.kubernetes.io/credential-id";

pub struct Mapping {
    pub username: Source,
    pub groups: Option<Source>,
    pub uid: Option<Source>,
    pub extra: Vec<(String, Program)>,
    pub required_claims: Vec<(String, String)>,
    pub claim_rules: Vec<Rule>,
    pub user_rules: Vec<Rule>,
}

/// Where a part of the user comes from.
pub enum Source {
    Claim { name: String, prefix: String },
    Expression(Program),
}

/// An expression that must be true.
pub struct Rule {
    pub program: Program,
    pub message: String,
}

impl Mapping {
    /// The user that `claims` describe, if every rule holds.
    pub fn user(&self, claims: &Value) -> Result<Identity, String> {
        let mut token = Subject::new("claims", claims);
        for (claim, wanted) in &self.required_claims {
            match claims.get(claim) {
                None => return Err(format!("required claim {claim} not present in ID token")),
                Some(found) if found == wanted => {}
                Some(_) => return Err(format!("required claim {claim} value does not match")),
            }
        }
        token.check(&self.claim_rules).map_err(evaluating("claim validation expression"))?;

        if matches!(&self.username, Source::Claim { name, .. } if name == "email")
            && claims.get("email_verified").is_some_and(|verified| *verified != true)
        {
            return Err("email not verified".into());
        }
        let name = token.string(&self.username).map_err(evaluating("username"))?;
        if name == self.username.prefix() {
            return Err("an empty username is not allowed".into());
        }
        let groups = self.groups.as_ref().map(|it| token.strings(it)).transpose().map_err(evaluating("groups"))?;
        let uid = self.uid.as_ref().map(|it| token.string(it)).transpose().map_err(evaluating("uid"))?;
        let mut extra = BTreeMap::new();
        if let Some(id) = claims["jti"].as_str().filter(|id| !id.is_empty()) {
            extra.insert(CREDENTIAL_ID.to_owned(), vec![format!("JTI={id}")]);
        }
        for (key, program) in &self.extra {
            let values = token.evaluate(program).and_then(|value| strings(&value, "")).map_err(evaluating(key))?;
            if !values.is_empty() {
                extra.insert(key.clone(), values);
            }
        }
        let user = Identity { name, uid: uid.unwrap_or_default(), groups: groups.unwrap_or_default(), extra };

        if !self.user_rules.is_empty() {
            let info = json!({"username": user.name, "uid": user.uid, "groups": user.groups, "extra": user.extra});
            Subject::new("user", &info).check(&self.user_rules).map_err(evaluating("user info validation rule"))?;
        }
        Ok(user)
    }
}

impl Source {
    fn prefix(&self) -> &str {
        match self {
            Self::Claim { prefix, .. } => prefix,
            Self::Expression(_) => "",
        }
    }
}

fn evaluating(what: &str) -> impl Fn(String) -> String {
    move |fault| format!("error evaluating {what}: {fault}")
}

/// What expressions are asked about, with the cost that they may still spend on it.
struct Subject<'a> {
    variable: &'static str,
    value: &'a Value,
    budget: Budget,
}

impl<'a> Subject<'a> {
    fn new(variable: &'static str, value: &'a Value) -> Self {
        Self { variable, value, budget: Budget::default() }
    }

    fn evaluate(&mut self, program: &Program) -> Result<Value, String> {
        let bindings = Bindings::new().json(self.variable, self.value);
        let result = program.evaluate(&bindings, &mut self.budget).and_then(|result| result.to_json());
        result.map_err(|error| format!("expression '{}' resulted in error: {error}", program.source()))
    }

    fn check(&mut self, rules: &[Rule]) -> Result<(), String> {
        for Rule { program, message } in rules {
            if self.evaluate(program)? != true {
                return Err(format!("validation expression '{}' failed: {message}", program.source()));
            }
        }
        Ok(())
    }

    fn string(&mut self, source: &Source) -> Result<String, String> {
        match source {
            Source::Claim { name, prefix } => match self.value.get(name) {
                Some(Value::String(text)) => Ok(format!("{prefix}{text}")),
                Some(_) => Err(format!("claim {name:?} is not a string")),
                None => Err(format!("claim {name:?} not present")),
            },
            Source::Expression(program) => match self.evaluate(program)? {
                Value::String(text) => Ok(text),
                _ => Err("the expression must return a string".into()),
            },
        }
    }

    fn strings(&mut self, source: &Source) -> Result<Vec<String>, String> {
        match source {
            Source::Claim { name, prefix } => strings(&self.value[name], prefix),
            Source::Expression(program) => strings(&self.evaluate(program)?, ""),
        }
    }
}

/// A string or a list of them. Null and empty strings count as absent.
fn strings(value: &Value, prefix: &str) -> Result<Vec<String>, String> {
    let items = match value {
        Value::Null => &[],
        Value::Array(items) => items.as_slice(),
        single => std::slice::from_ref(single),
    };
    let prefixed = items.iter().filter(|item| **item != "").map(|item| Some(format!("{prefix}{}", item.as_str()?)));
    prefixed.collect::<Option<_>>().ok_or_else(|| "it must be a string or a list of strings".into())
}
