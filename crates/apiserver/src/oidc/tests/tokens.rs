use std::time::Duration;

use aws_lc_rs::hmac;

use super::*;

const ANN: &str = "oidc:ann []";

async fn issuer_with_key() -> (TestIssuer, Signer) {
    let (issuer, signer) = (TestIssuer::start().await, Signer::elliptic("ES256", "one"));
    issuer.publish(&[&signer]);
    (issuer, signer)
}

#[tokio::test]
async fn every_asymmetric_algorithm_is_accepted_and_no_other() {
    let issuer = TestIssuer::start().await;
    let elliptic = ["ES256", "ES384", "ES512"].map(|algorithm| Signer::elliptic(algorithm, algorithm));
    let signers: Vec<_> = Signer::rsa().into_iter().chain(elliptic).collect();
    issuer.publish(&signers.iter().collect::<Vec<_>>());
    let ((external, _folder), claims) = (start_with(&[issuer.entry()]), issuer.claims(json!({})));
    for signer in &signers {
        assert_eq!(verdict(&external, &signer.sign(&claims)).await, ANN, "{}", signer.header);
    }
    assert_eq!(verdict(&external, &signers[8].sign_with(json!({"kid": null}), &claims)).await, ANN);

    let signed =
        |algorithm: &str| format!("{}.{}", encode(json!({"alg": algorithm}).to_string()), encode(claims.to_string()));
    let public_key = hmac::Key::new(hmac::HMAC_SHA256, signers[0].jwk.to_string().as_bytes());
    let mac = encode(hmac::sign(&public_key, signed("HS256").as_bytes()));
    let cases = [
        (format!("{}.", signed("none")), "unsupported algorithm"),
        (format!("{}.{mac}", signed("HS256")), "unsupported algorithm"),
        (format!("{}.", signed("RS256")), "failed to verify signature"),
        (signers[6].sign_with(json!({"alg": "ES384"}), &claims), "failed to verify signature"),
        (signers[6].sign_with(json!({"crit": ["b64"]}), &claims), "critical header"),
        (Signer::elliptic("ES256", "ES256").sign(&claims), "failed to verify signature"),
        ("a.b.c".into(), "nobody"),
    ];
    for (token, expected) in cases {
        let verdict = verdict(&external, &token).await;
        assert!(verdict.contains(expected), "{expected}: {verdict}");
    }
}

#[tokio::test]
async fn claims_are_checked_and_mapped() {
    let (issuer, signer) = issuer_with_key().await;
    let any = json!({"issuer": {"audiences": ["cli", "web"], "audienceMatchPolicy": "MatchAny"}});
    let email = json!({"claimMappings": {"username": {"claim": "email", "prefix": ""}}});
    let tenant = json!({"claimValidationRules": [{"claim": "hd", "requiredValue": "a"}]});
    #[rustfmt::skip]
    let cases = [
        (&json!({}), json!({"groups": ["a", "b"]}),                  r#"oidc:ann ["team:a", "team:b"]"#),
        (&json!({}), json!({"groups": "a"}),                         r#"oidc:ann ["team:a"]"#),
        (&json!({}), json!({"groups": [1]}),                         "a list of strings"),
        (&json!({}), json!({"sub": null}),                           "not present"),
        (&json!({}), json!({"sub": ""}),                             "empty username"),
        (&json!({}), json!({"iss": "https://other.invalid"}),        "nobody"),
        (&json!({}), json!({"aud": "web"}),                          "expected audience"),
        (&any,       json!({"aud": ["x", "web"]}),                   ANN),
        (&any,       json!({"aud": null}),                           "expected audience"),
        (&json!({}), json!({"exp": now() - 1}),                      "expired"),
        (&json!({}), json!({"exp": null}),                           "expired"),
        (&json!({}), json!({"exp": 1e300}),                          ANN),
        (&json!({}), json!({"nbf": now() + 30}),                     ANN),
        (&json!({}), json!({"nbf": now() + 590}),                    "not before"),
        (&email,     json!({"email": "a@b"}),                        "a@b []"),
        (&email,     json!({"email": "a", "email_verified": "true"}), "email not verified"),
        (&tenant,    json!({"hd": "a"}),                             ANN),
        (&tenant,    json!({"hd": "b"}),                             "does not match"),
        (&tenant,    json!({}),                                      "not present"),
    ];
    for (entry, changes, expected) in cases {
        let (external, _folder) = start_with(&[merged(issuer.entry(), entry.clone())]);
        let verdict = verdict(&external, &signer.sign(&issuer.claims(changes.clone()))).await;
        assert!(verdict.contains(expected), "{changes}: {verdict}");
    }
}

#[tokio::test]
async fn expressions_map_and_validate() {
    let (issuer, signer) = issuer_with_key().await;
    let (external, _folder) = start_with(&[json!({
        "issuer": issuer.entry()["issuer"],
        "claimValidationRules": [{"expression": "claims.?banned.orValue(false) == false", "message": "banned"}],
        "claimMappings": {
            "username": {"expression": "claims.sub + ':outside'"},
            "groups": {"expression": "claims.roles.split(',')"},
            "uid": {"expression": "claims.sub"},
            "extra": [
                {"key": "example.com/client", "valueExpression": "claims.aud"},
                {"key": "example.com/absent", "valueExpression": "''"},
            ],
        },
        "userValidationRules": [{"expression": "user.groups.all(g, !g.startsWith('system:'))", "message": "reserved"}],
    })]);
    let token = signer.sign(&issuer.claims(json!({"roles": "a,,b", "jti": "7"})));
    let Accepted { user, audiences } =
        external.authenticate(&token, &["x".into(), "api".into()]).await.unwrap().unwrap();
    assert_eq!(
        json!([user.name, user.uid, user.groups, audiences]),
        json!(["ann:outside", "ann", ["a", "b"], ["api"]])
    );
    let extra = json!({"authentication.kubernetes.io/credential-id": ["JTI=7"], "example.com/client": ["cli"]});
    assert_eq!(json!(user.extra), extra);
    assert!(external.authenticate(&token, &["cli".into()]).await.unwrap().is_none());

    for (changes, expected) in [
        (json!({"roles": "a", "banned": true}), "failed: banned"),
        (json!({"roles": "system:masters"}), "failed: reserved"),
        (json!({}), "no such key"),
    ] {
        let verdict = verdict(&external, &signer.sign(&issuer.claims(changes))).await;
        assert!(verdict.contains(expected), "{verdict}");
    }
}

#[tokio::test]
async fn an_issuer_vouches_for_its_own_tokens_only() {
    let ((first, first_key), (second, second_key)) = (issuer_with_key().await, issuer_with_key().await);
    let name = "https://second.invalid";
    second.pages.lock()["/elsewhere"] = json!({"issuer": name, "jwks_uri": format!("{}/keys", second.remote.url)});
    let found_at = |path: &str, name: &str| {
        merged(second.entry(), json!({"issuer": {"url": name, "discoveryURL": format!("{}{path}", second.remote.url)}}))
    };
    let misnamed = "https://third.invalid";
    let (external, _folder) = start_with(&[first.entry(), found_at("/elsewhere", name), found_at(DISCOVERY, misnamed)]);
    let claims = |name: &str| second.claims(json!({"iss": name}));
    assert_eq!(verdict(&external, &first_key.sign(&first.claims(json!({})))).await, ANN);
    assert_eq!(verdict(&external, &second_key.sign(&claims(name))).await, ANN);
    assert!(verdict(&external, &first_key.sign(&claims(name))).await.contains("failed to verify signature"));
    assert!(verdict(&external, &second_key.sign(&claims(misnamed))).await.contains("describes another issuer"));
}

#[tokio::test]
async fn keys_follow_the_issuer_through_an_outage_and_a_rotation() {
    let issuer = TestIssuer::start().await;
    let [old, new] = ["old", "new"].map(|id| Signer::elliptic("ES256", id));
    let (external, _folder) = start_with(&[issuer.entry()]);
    // Elliptic signatures are random, so no two of these tokens are the same to the cache.
    let claims = issuer.claims(json!({}));
    assert!(verdict(&external, &old.sign(&claims)).await.contains("not initialized"));
    issuer.publish(&[&old]);
    assert_eq!(verdict(&external, &old.sign(&claims)).await, ANN);
    issuer.publish(&[&new]);
    assert_eq!(verdict(&external, &new.sign(&claims)).await, ANN);

    issuer.pages.lock()["/keys"].take();
    for _ in 0..200 {
        assert!(verdict(&external, &old.sign(&claims)).await.contains("failed to verify signature"));
    }
    assert!(issuer.remote.count("/keys") < 100);
    assert_eq!(verdict(&external, &new.sign(&claims)).await, ANN);
}

#[tokio::test]
async fn distributed_groups_must_be_signed_too() {
    let (issuer, signer) = issuer_with_key().await;
    let (external, _folder) = start_with(&[issuer.entry()]);
    let source = json!({"endpoint": format!("{}/groups", issuer.remote.url), "access_token": "pass"});
    let claims = issuer.claims(json!({"_claim_names": {"groups": "s"}, "_claim_sources": {"s": source}}));
    let groups = issuer.claims(json!({"groups": ["far"]}));
    issuer.pages.lock()["/groups"] = signer.sign(&groups).into();
    assert_eq!(verdict(&external, &signer.sign(&claims)).await, r#"oidc:ann ["team:far"]"#);
    assert_eq!(issuer.remote.requests.lock().last().unwrap().headers()["authorization"], "Bearer pass");

    let stranger = Signer::elliptic("ES256", "one");
    issuer.pages.lock()["/groups"] = stranger.sign(&groups).into();
    assert!(verdict(&external, &signer.sign(&claims)).await.contains("distributed claims: failed to verify"));
    // A token that is not genuine makes the server call nobody but its issuer.
    assert!(verdict(&external, &stranger.sign(&claims)).await.contains("verify token"));
    assert_eq!(issuer.remote.count("/groups"), 2);
}

#[tokio::test]
async fn a_changed_file_takes_effect_even_for_cached_tokens() {
    let (issuer, signer) = issuer_with_key().await;
    let ((external, folder), token) = (start_with(&[]), signer.sign(&issuer.claims(json!({}))));
    for (entries, expected) in [(vec![issuer.entry()], ANN), (vec![], "nobody")] {
        write_configuration(&folder.path().join("config"), json!({"jwt": entries}));
        let applied = async {
            while verdict(&external, &token).await != expected {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(60), applied).await.expect(expected);
    }
}

#[tokio::test]
async fn the_flags_prefix_names_and_limit_algorithms() {
    let (issuer, signer) = issuer_with_key().await;
    let token = signer.sign(&issuer.claims(json!({"email": "a@b"})));
    let cases = [
        ("sub", "", Algorithm::ES256, format!("{}#ann []", issuer.remote.url)),
        ("sub", "-", Algorithm::ES256, "ann []".into()),
        ("email", "", Algorithm::ES256, "a@b []".into()),
        ("sub", "", Algorithm::RS256, "oidc: verify token: id token signed with unsupported algorithm".into()),
    ];
    for (claim, prefix, algorithm, expected) in cases {
        let configuration = Configuration::from_flags(SingleIssuer {
            url: issuer.remote.url.clone(),
            client_id: "cli".into(),
            certificate_authority: issuer.remote.certificate.clone(),
            username_claim: claim.into(),
            username_prefix: prefix.into(),
            groups_claim: String::new(),
            groups_prefix: String::new(),
            required_claims: Vec::new(),
            algorithms: vec![algorithm],
        });
        let external = start(Settings { configuration: Some(configuration.unwrap()), webhook: None }).unwrap();
        let verdict = verdict(&external, &token).await;
        assert!(verdict.starts_with(&expected), "{verdict}");
    }
}
