//! One key of one provider, and the form of the values that it writes. Each form is upstream's, byte for byte.

use aws_lc_rs::aead::{self, Aad, LessSafeKey, Nonce, UnboundKey};
use aws_lc_rs::cipher::{
    self, DecryptionContext, PaddedBlockDecryptingKey, PaddedBlockEncryptingKey, UnboundCipherKey,
};
use crypto_secretbox::XSalsa20Poly1305;
use crypto_secretbox::aead::{Aead, KeyInit};

/// What every encrypted value starts with.
pub const ENCRYPTED: &str = "k8s:enc:";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provider {
    /// A 16-byte IV, then the PKCS #7 padded text. Nothing is authenticated.
    AesCbc,
    /// A 12-byte nonce, the text, and a tag that also covers the storage key.
    AesGcm,
    /// A 24-byte nonce, the tag, and the text.
    Secretbox,
}

impl Provider {
    pub const ALL: [Self; 3] = [Self::AesCbc, Self::AesGcm, Self::Secretbox];

    pub fn name(self) -> &'static str {
        match self {
            Self::AesCbc => "aescbc",
            Self::AesGcm => "aesgcm",
            Self::Secretbox => "secretbox",
        }
    }

    pub fn key_sizes(self) -> &'static [usize] {
        if self == Self::Secretbox { &[32] } else { &[16, 24, 32] }
    }
}

/// It has no `Debug`, so that it cannot be logged.
#[derive(Clone, PartialEq, Eq)]
pub struct Key {
    provider: Provider,
    /// `k8s:enc:PROVIDER:v1:NAME:`
    pub prefix: String,
    pub secret: Vec<u8>,
}

impl Key {
    /// `secret` has one of the provider's key sizes.
    pub fn new(provider: Provider, name: &str, secret: Vec<u8>) -> Self {
        Self { provider, prefix: format!("{ENCRYPTED}{}:v1:{name}:", provider.name()), secret }
    }

    /// `None` only if the system has no random numbers.
    pub fn seal(&self, storage_key: &str, plain: &[u8]) -> Option<Vec<u8>> {
        let mut text = plain.to_vec();
        let nonce = match self.provider {
            Provider::AesCbc => {
                let context = PaddedBlockEncryptingKey::cbc_pkcs7(self.block_key()?).ok()?.encrypt(&mut text).ok()?;
                <&[u8]>::try_from(&context).ok()?.to_vec()
            }
            Provider::AesGcm => {
                let nonce = random()?;
                let (once, aad) = (Nonce::assume_unique_for_key(nonce), Aad::from(storage_key));
                self.gcm_key()?.seal_in_place_append_tag(once, aad, &mut text).ok()?;
                nonce.to_vec()
            }
            Provider::Secretbox => {
                let nonce = random::<24>()?;
                text = XSalsa20Poly1305::new_from_slice(&self.secret).ok()?.encrypt(&nonce.into(), plain).ok()?;
                nonce.to_vec()
            }
        };
        Some([self.prefix.as_bytes(), &nonce, &text].concat())
    }

    /// `None` unless this key wrote `stored`.
    pub fn open(&self, storage_key: &str, stored: &[u8]) -> Option<Vec<u8>> {
        let body = stored.strip_prefix(self.prefix.as_bytes())?;
        match self.provider {
            Provider::AesCbc => {
                let (iv, text) = body.split_first_chunk::<16>().filter(|(_, text)| !text.is_empty())?;
                let (key, mut text) = (PaddedBlockDecryptingKey::cbc_pkcs7(self.block_key()?).ok()?, text.to_vec());
                let plain = key.decrypt(&mut text, DecryptionContext::Iv128(iv.into())).ok()?;
                // One wrong key in 256 yields valid padding, so the text must also begin as JSON or protobuf does.
                (plain.starts_with(b"{\"") || plain.starts_with(b"k8s\0")).then(|| plain.to_vec())
            }
            Provider::AesGcm => {
                let (nonce, text) = body.split_first_chunk()?;
                let (once, aad) = (Nonce::assume_unique_for_key(*nonce), Aad::from(storage_key));
                Some(self.gcm_key()?.open_in_place(once, aad, &mut text.to_vec()).ok()?.to_vec())
            }
            Provider::Secretbox => {
                let (nonce, text) = body.split_first_chunk::<24>()?;
                XSalsa20Poly1305::new_from_slice(&self.secret).ok()?.decrypt(&(*nonce).into(), text).ok()
            }
        }
    }

    fn block_key(&self) -> Option<UnboundCipherKey> {
        let algorithm = self.by_size([&cipher::AES_128, &cipher::AES_192, &cipher::AES_256]);
        UnboundCipherKey::new(algorithm, &self.secret).ok()
    }

    fn gcm_key(&self) -> Option<LessSafeKey> {
        let algorithm = self.by_size([&aead::AES_128_GCM, &aead::AES_192_GCM, &aead::AES_256_GCM]);
        UnboundKey::new(algorithm, &self.secret).ok().map(LessSafeKey::new)
    }

    fn by_size<T>(&self, [small, medium, large]: [T; 3]) -> T {
        match self.secret.len() {
            16 => small,
            24 => medium,
            _ => large,
        }
    }
}

pub fn random<const N: usize>() -> Option<[u8; N]> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).ok().map(|()| bytes)
}
