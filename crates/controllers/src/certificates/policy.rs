//! What each built-in signer agrees to sign. The complaints are upstream's, since they show in `kubectl describe`.

use keelson_pki::{AltName, Usage};

/// A signer that every cluster has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BuiltinSigner {
    /// Client certificates for anyone.
    Client,
    /// Client certificates for nodes.
    KubeletClient,
    /// Serving certificates for nodes.
    KubeletServing,
}

/// What the rules look at.
pub struct Asked<'a> {
    pub common_name: &'a str,
    pub organizations: Vec<&'a str>,
    pub alt_names: &'a [AltName],
    pub usages: &'a [String],
}

impl<'a> Asked<'a> {
    pub fn new(request: &'a keelson_pki::CertificateRequest, usages: &'a [String]) -> Self {
        let organizations = request.organizations().collect();
        Self { common_name: request.common_name(), organizations, alt_names: &request.alt_names, usages }
    }
}

impl BuiltinSigner {
    pub(super) fn named(name: &str) -> Option<Self> {
        match name {
            "kubernetes.io/kube-apiserver-client" => Some(Self::Client),
            "kubernetes.io/kube-apiserver-client-kubelet" => Some(Self::KubeletClient),
            "kubernetes.io/kubelet-serving" => Some(Self::KubeletServing),
            _ => None,
        }
    }

    /// The usages of the certificate, or why there will be none.
    pub(super) fn check(self, asked: &Asked<'_>) -> Result<Vec<Usage>, String> {
        let usages: Result<Vec<_>, _> = asked.usages.iter().map(|name| self.usage(name).ok_or(name)).collect();
        if self == Self::Client {
            return match usages {
                Err(name) => Err(format!("invalid usage for client certificate: {name}")),
                Ok(usages) if usages.contains(&Usage::ClientAuth) => Ok(usages),
                Ok(_) => Err("missing required usage for client certificate: client auth".to_owned()),
            };
        }
        self.check_node(asked)?;
        let (purpose, all) = match self {
            Self::KubeletServing => (Usage::ServerAuth, "digital signature key encipherment server auth"),
            _ => (Usage::ClientAuth, "client auth digital signature key encipherment"),
        };
        // Only RSA keys encipher, so that one is optional.
        let usages =
            usages.ok().filter(|usages| usages.contains(&purpose) && usages.contains(&Usage::DigitalSignature));
        usages.ok_or_else(|| format!("usages did not match [{all}]"))
    }

    fn usage(self, name: &str) -> Option<Usage> {
        match name {
            "digital signature" => Some(Usage::DigitalSignature),
            "key encipherment" => Some(Usage::KeyEncipherment),
            "server auth" if self == Self::KubeletServing => Some(Usage::ServerAuth),
            "client auth" if self != Self::KubeletServing => Some(Usage::ClientAuth),
            _ => None,
        }
    }

    fn check_node(self, asked: &Asked<'_>) -> Result<(), String> {
        let serves = self == Self::KubeletServing;
        let is_host = |name: &AltName| matches!(name, AltName::Dns(_) | AltName::Ip(_));
        if asked.organizations != ["system:nodes"] {
            return Err("subject organization is not system:nodes".to_owned());
        }
        if serves && !asked.alt_names.iter().any(is_host) {
            return Err("DNS or IP subjectAltName is required".to_owned());
        }
        if let Some(name) = asked.alt_names.iter().find(|name| !(serves && is_host(name))) {
            let kind = match name {
                AltName::Dns(_) => "DNS",
                AltName::Email(_) => "Email",
                AltName::Ip(_) => "IP",
                AltName::Uri(_) => "URI",
            };
            return Err(format!("{kind} subjectAltNames are not allowed"));
        }
        if !asked.common_name.starts_with("system:node:") {
            return Err("subject common name does not begin with system:node:".to_owned());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::BuiltinSigner::{Client, KubeletClient, KubeletServing};
    use super::*;

    #[test]
    fn each_signer_signs_only_its_own_kind() {
        const NODE: &str = "system:node:a system:nodes";
        const CLIENT: &str = "digital signature,client auth";
        const SERVER: &str = "key encipherment,digital signature,server auth";
        let (host, uri) = (|| AltName::Dns("a".into()), || AltName::Uri("spiffe://a".into()));
        #[rustfmt::skip]
        let cases = [
            (Client,         "jane a b",                     vec![uri()],         "client auth",       ""),
            (Client,         "jane",                         vec![],              SERVER,              "invalid usage"),
            (Client,         "jane",                         vec![],              "digital signature", "missing required"),
            (KubeletClient,  NODE,                           vec![],              CLIENT,              ""),
            (KubeletClient,  NODE,                           vec![],              "client auth",       "usages did not"),
            (KubeletClient,  NODE,                           vec![host()],        CLIENT,              "DNS subjectAltNames"),
            (KubeletClient,  "system:node:a system:nodes b", vec![],              CLIENT,              "subject organization"),
            (KubeletClient,  "jane system:nodes",            vec![],              CLIENT,              "subject common name"),
            (KubeletServing, NODE,                           vec![host()],        SERVER,              ""),
            (KubeletServing, NODE,                           vec![host()],        CLIENT,              "usages did not"),
            (KubeletServing, NODE,                           vec![],              SERVER,              "DNS or IP"),
            (KubeletServing, NODE,                           vec![host(), uri()], SERVER,              "URI subjectAltNames"),
        ];
        for (signer, subject, alt_names, usages, complaint) in cases {
            let (mut names, usages) = (subject.split(' '), usages.split(',').map(str::to_owned).collect::<Vec<_>>());
            let common_name = names.next().unwrap();
            let asked = Asked { common_name, organizations: names.collect(), alt_names: &alt_names, usages: &usages };
            let found = signer.check(&asked).err().unwrap_or_default();
            assert!(found.starts_with(complaint) && found.is_empty() == complaint.is_empty(), "{subject}: {found}");
        }
    }
}
