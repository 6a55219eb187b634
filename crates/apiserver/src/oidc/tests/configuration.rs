use super::*;

fn entry() -> Value {
    json!({
        "issuer": {"url": "https://issuer.invalid", "audiences": ["a"]},
        "claimMappings": {"username": {"claim": "sub", "prefix": ""}},
    })
}

fn read(fields: Value) -> Result<Configuration, String> {
    let folder = tempfile::tempdir().unwrap();
    write_configuration(&folder.path().join("config"), fields);
    Configuration::from_file(&folder.path().join("config")).map_err(|error| error.to_string())
}

#[test]
fn each_fault_in_an_issuer_is_reported_at_its_field() {
    let issuer = |fields: Value| json!({"issuer": fields});
    let rules = |rules: Value| json!({"claimValidationRules": rules});
    let mappings = |fields: Value| json!({"claimMappings": fields});
    let name = |source: &str| mappings(json!({"username": {"claim": null, "prefix": null, "expression": source}}));
    let extra = |key: &str| mappings(json!({"extra": [{"key": key, "valueExpression": "'a'"}]}));
    let user = |source: &str| json!({"userValidationRules": [{"expression": source}]});
    #[rustfmt::skip]
    let cases = [
        (issuer(json!({"url": null})),                               "jwt[0].issuer.url: Required"),
        (issuer(json!({"url": "http://a"})),                         "scheme must be https"),
        (issuer(json!({"url": "https://u@a"})),                      "username or password"),
        (issuer(json!({"url": "https://a?b"})),                      "a query"),
        (issuer(json!({"url": "https://a#b"})),                      "a fragment"),
        (issuer(json!({"url": "https://"})),                         "well formed"),
        (issuer(json!({"discoveryURL": "https://issuer.invalid/"})), "must be different from URL"),
        (issuer(json!({"discoveryUrl": "https://a"})),               "discoveryUrl: Forbidden: unknown field"),
        (issuer(json!({"audiences": []})),                           "at least one jwt[0].issuer.audiences"),
        (issuer(json!({"audiences": "a"})),                          "must be a list"),
        (issuer(json!({"audiences": ["a", "a"]})),                   "audiences[1]: Duplicate"),
        (issuer(json!({"audiences": ["a", "b"]})),                   "must be MatchAny for multiple"),
        (issuer(json!({"audienceMatchPolicy": "MatchAll"})),         "must be empty or MatchAny"),
        (issuer(json!({"certificateAuthority": "a"})),               "any valid PEM"),
        (issuer(json!({"egressSelectorType": "cluster"})),           "not supported"),
        (rules(json!([{}])),                                         "claim or expression is required"),
        (rules(json!([{"claim": "a", "expression": "true"}])),       "can't both be set"),
        (rules(json!([{"claim": "a", "message": "b"}])),             "[0].message: Invalid"),
        (rules(json!([{"expression": "true", "requiredValue": "b"}])), "[0].requiredValue: Invalid"),
        (rules(json!([{"claim": "a"}, {"claim": "a"}])),             "[1].claim: Duplicate"),
        (rules(json!([{"expression": "true"}, {"expression": "true"}])), "[1].expression: Duplicate"),
        (rules(json!([{"expression": "claims.a"}])),                 "must evaluate to bool"),
        (mappings(json!({"username": null})),                        "username: Required"),
        (mappings(json!({"groups": {"claim": "a"}})),                "groups.prefix: Required"),
        (mappings(json!({"groups": {"expression": "'a'", "prefix": ""}})), "groups.prefix: Invalid"),
        (mappings(json!({"uid": {"claim": "a", "expression": "'a'"}})), "can't both be set"),
        (mappings(json!({"extra": [{"key": "a.b/c"}]})),             "valueExpression: Required"),
        (name("claims.email"),                                       "claims.email_verified must be used"),
        (name("user.username"),                                      "compilation failed"),
        (extra("a"),                                                 "domain-prefixed"),
        (extra("a.b/C"),                                             "lowercase"),
        (extra("a.k8s.io/b"),                                        "reserved"),
        (user(""),                                                   "[0].expression: Required"),
        (user("user.name == ''"),                                    "compilation failed"),
    ];
    for (changes, complaint) in cases {
        let message = read(json!({"jwt": [merged(entry(), changes)]})).err().expect(complaint);
        assert!(message.contains(complaint), "{complaint}: {message}");
    }
    let verified =
        merged(name("claims.email"), rules(json!([{"expression": "claims.?email_verified.orValue(true) == true"}])));
    for changes in [verified, extra("notk8s.io/a")] {
        assert_eq!(read(json!({"jwt": [merged(entry(), changes)]})).err(), None);
    }
}

#[test]
fn faults_in_the_whole_are_reported() {
    let cases = [
        (json!({"apiVersion": "v1"}), "apiVersion: Unsupported"),
        (json!({"kind": null}), "kind: Unsupported"),
        (json!({"jwt": [entry(), entry()]}), "jwt[1].issuer.url: Duplicate"),
        (json!({"jwt": vec![entry(); 65]}), "at most 64"),
        (json!({"anonymous": {"conditions": [{"path": "/livez"}]}}), "enabled should be set to true"),
    ];
    for (fields, complaint) in cases {
        let message = read(fields).err().expect(complaint);
        assert!(message.contains(complaint), "{message}");
    }
    let reserved = read(json!({"jwt": [entry()]})).unwrap().compile(&["https://issuer.invalid".into()]);
    assert!(reserved.err().unwrap().to_string().contains("disallowed issuers"));
}

#[test]
fn a_file_from_windows_is_read() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let text = "\u{feff}apiVersion: apiserver.config.k8s.io/v1beta1\r\nkind: AuthenticationConfiguration\r\njwt:\r\n\
        anonymous: {enabled: true, conditions: [path: /livez]}\r\n";
    fs::write(&file, text).unwrap();
    let anonymous = Configuration::from_file(file.path()).unwrap().anonymous;
    assert_eq!(anonymous, Some(Anonymous { enabled: true, paths: vec!["/livez".into()] }));
}
