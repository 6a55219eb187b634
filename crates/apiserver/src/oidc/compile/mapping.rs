//! Validates and compiles an issuer's claim mappings and validation rules.

use std::collections::HashSet;

use keelson_expressions::{Declaration, Environment, Program, Type};
use keelson_primitives::{FieldErrors, FieldPath, JsonExt, names};
use serde_json::Value;

use crate::oidc::mapping::{Mapping, Rule, Source};

const EITHER: &str = "claim or expression is required";
const NOT_BOTH: &str = "claim and expression can't both be set";
const UNVERIFIED_EMAIL: &str = "claims.email_verified must be used in claimMappings.username.expression or \
    claimMappings.extra[*].valueExpression or claimValidationRules[*].expression when claims.email is used in \
    claimMappings.username.expression";

/// `entry` is an item of `jwt`, at `path`.
pub fn compile(entry: &Value, path: &FieldPath, errors: &mut FieldErrors) -> Option<Mapping> {
    let environment = Environment::new().variable("claims", Declaration::map(Declaration::dynamic()));
    let mut compiler = Compiler { environment, errors };
    let (required_claims, claim_rules) =
        compiler.claim_rules(entry.items_at("claimValidationRules"), &path.field("claimValidationRules"));

    let (mappings, at) = (&entry["claimMappings"], path.field("claimMappings"));
    if ["username.claim", "username.expression"].iter().all(|key| mappings.str_at(key).is_empty()) {
        compiler.errors.required(at.field("username"), EITHER);
    }
    let [username, groups] = ["username", "groups"].map(|key| compiler.prefixed(&mappings[key], &at.field(key)));
    let uid = compiler.source(&mappings["uid"], &at.field("uid"));
    let extra = compiler.extra(mappings.items_at("extra"), &at.field("extra"));
    if let Some(Source::Expression(name)) = &username {
        let rules = claim_rules.iter().map(|rule| &rule.program);
        let mut programs = rules.chain(extra.iter().map(|(_, program)| program)).chain([name]);
        if name.selects("claims", "email") && !programs.any(|program| program.selects("claims", "email_verified")) {
            compiler.errors.invalid(at.field("username").field("expression"), name.source(), UNVERIFIED_EMAIL);
        }
    }

    compiler.environment = user_environment();
    let user_rules = compiler.user_rules(entry.items_at("userValidationRules"), &path.field("userValidationRules"));
    Some(Mapping { username: username?, groups, uid, extra, required_claims, claim_rules, user_rules })
}

fn user_environment() -> Environment {
    let strings = || Declaration::list(Declaration::string());
    let fields = [
        ("username", Declaration::string()),
        ("uid", Declaration::string()),
        ("groups", strings()),
        ("extra", Declaration::map(strings())),
    ];
    Environment::new().variable("user", Declaration::object("kubernetes.UserInfo", fields))
}

struct Compiler<'a> {
    environment: Environment,
    errors: &'a mut FieldErrors,
}

impl Compiler<'_> {
    fn program(&mut self, source: &str, path: &FieldPath) -> Option<Program> {
        if source.is_empty() {
            self.errors.required(path, "");
            return None;
        }
        let compiled = self.environment.compile(source);
        compiled.map_err(|error| self.errors.invalid(path, source, format!("compilation failed: {error}"))).ok()
    }

    fn rule<'a>(&mut self, rule: &'a Value, path: &FieldPath, seen: &mut HashSet<&'a str>) -> Option<Rule> {
        let (source, path) = (rule.str_at("expression"), path.field("expression"));
        if !source.is_empty() && !seen.insert(source) {
            self.errors.duplicate(path, source);
            return None;
        }
        let program = self.program(source, &path)?;
        if *program.result_type() != Type::Bool {
            self.errors.invalid(path, source, "must evaluate to bool");
        }
        Some(Rule { program, message: rule.str_at("message").to_owned() })
    }

    fn user_rules(&mut self, rules: &[Value], path: &FieldPath) -> Vec<Rule> {
        let mut seen = HashSet::new();
        rules.iter().enumerate().filter_map(|(index, rule)| self.rule(rule, &path.index(index), &mut seen)).collect()
    }

    /// The claims that must have some value, and the expressions that must hold.
    fn claim_rules(&mut self, rules: &[Value], path: &FieldPath) -> (Vec<(String, String)>, Vec<Rule>) {
        let (mut required, mut compiled, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
        for (index, rule) in rules.iter().enumerate() {
            let path = path.index(index);
            let mut forbid = |key: &str, beside: &str| {
                if !rule.str_at(key).is_empty() {
                    let detail = format!("may not be specified when {beside} is set");
                    self.errors.invalid(path.field(key), rule.str_at(key), detail);
                }
            };
            match (rule.str_at("claim"), rule.str_at("expression")) {
                ("", "") => self.errors.required(&path, EITHER),
                ("", _) => {
                    forbid("requiredValue", "expression");
                    compiled.extend(self.rule(rule, &path, &mut seen));
                }
                (claim, "") => {
                    forbid("message", "claim");
                    if required.iter().any(|(earlier, _)| earlier == claim) {
                        self.errors.duplicate(path.field("claim"), claim);
                    }
                    required.push((claim.to_owned(), rule.str_at("requiredValue").to_owned()));
                }
                (claim, _) => self.errors.invalid(&path, claim, NOT_BOTH),
            }
        }
        (required, compiled)
    }

    fn source(&mut self, mapping: &Value, path: &FieldPath) -> Option<Source> {
        match (mapping.str_at("claim"), mapping.str_at("expression")) {
            ("", "") => None,
            ("", source) => self.program(source, &path.field("expression")).map(Source::Expression),
            (name, "") => Some(Source::Claim { name: name.to_owned(), prefix: mapping.str_at("prefix").to_owned() }),
            _ => {
                self.errors.invalid(path, "", NOT_BOTH);
                None
            }
        }
    }

    /// Going without a prefix lets an issuer name anyone, so it has to be said.
    fn prefixed(&mut self, mapping: &Value, path: &FieldPath) -> Option<Source> {
        let source = self.source(mapping, path)?;
        match (&source, mapping["prefix"].as_str()) {
            (Source::Claim { .. }, None) => self.errors.required(
                path.field("prefix"),
                "prefix is required when claim is set. It can be set to an empty string to disable prefixing",
            ),
            (Source::Expression(_), Some(prefix)) => {
                self.errors.invalid(path.field("prefix"), prefix, "may not be specified when expression is set");
            }
            _ => {}
        }
        Some(source)
    }

    fn extra(&mut self, mappings: &[Value], path: &FieldPath) -> Vec<(String, Program)> {
        let (mut extra, mut seen) = (Vec::new(), HashSet::new());
        for (index, mapping) in mappings.iter().enumerate() {
            let (key, path) = (mapping.str_at("key"), path.index(index));
            if key.is_empty() {
                self.errors.required(path.field("key"), "");
            } else if !seen.insert(key) {
                self.errors.duplicate(path.field("key"), key);
            } else if let Some(fault) = extra_key_fault(key) {
                self.errors.invalid(path.field("key"), key, fault);
            }
            let program = self.program(mapping.str_at("valueExpression"), &path.field("valueExpression"));
            extra.extend(program.map(|program| (key.to_owned(), program)));
        }
        extra
    }
}

fn extra_key_fault(key: &str) -> Option<&'static str> {
    let is_in_path = |letter: char| letter.is_ascii_alphanumeric() || "/-._~%!$&'()*+,;=:".contains(letter);
    let (domain, path) = key.split_once('/').unwrap_or_default();
    let is_below = |reserved: &str| domain.strip_suffix(reserved).is_some_and(|it| it.is_empty() || it.ends_with('.'));
    if key != key.to_lowercase() {
        Some("must be lowercase")
    } else if !names::is_dns_subdomain(domain) || path.is_empty() || !path.chars().all(is_in_path) {
        Some(r#"must be a domain-prefixed path (such as "acme.io/foo")"#)
    } else if is_below("k8s.io") || is_below("kubernetes.io") {
        Some("k8s.io, kubernetes.io and their subdomains are reserved for Kubernetes use")
    } else {
        None
    }
}
