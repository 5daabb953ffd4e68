//! The TLS settings, with every client certificate that Go would accept.

use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kube::Config;
use kube::client::ConfigExt;
use kube::config::AuthInfo;
use rustls::ClientConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use secrecy::ExposeSecret;

use super::p521;

/// Takes the client certificate out of `config`. `kube` would have it parsed as a server's, and
/// so refuse X.509 version 1, which is what `openssl x509 -req` long wrote by default.
pub fn settings(config: &mut Config) -> anyhow::Result<ClientConfig> {
    p521::install_verifiers();
    let identity = take_identity(&mut config.auth_info)?;
    let mut settings = config.rustls_client_config()?;
    // A credential plugin's certificate comes first.
    if let Some(identity) = identity
        && !settings.client_auth_cert_resolver.has_certs()
    {
        settings.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
    }
    Ok(settings)
}

fn take_identity(user: &mut AuthInfo) -> anyhow::Result<Option<CertifiedKey>> {
    let inline = user.client_certificate_data.take();
    let path = user.client_certificate.take();
    let chain = load(inline.as_deref(), path, "client certificate")?;
    let inline = user.client_key_data.take();
    let inline = inline.as_ref().map(ExposeSecret::expose_secret);
    let key = load(inline, user.client_key.take(), "client key")?;
    match (chain, key) {
        (Some(chain), Some(key)) => identity(&chain, &key).map(Some),
        (None, None) => Ok(None),
        _ => Err(anyhow!(
            "a client certificate and its key must both be given"
        )),
    }
}

fn load(inline: Option<&str>, path: Option<String>, what: &str) -> anyhow::Result<Option<Vec<u8>>> {
    let inline = inline.filter(|text| !text.is_empty());
    match (inline, path.filter(|path| !path.is_empty())) {
        (Some(text), _) => (BASE64_STANDARD.decode(text.replace(char::is_whitespace, "")))
            .map(Some)
            .with_context(|| format!("the {what} is not base64")),
        (None, Some(path)) => std::fs::read(&path)
            .map(Some)
            .with_context(|| format!("cannot read the {what} {path:?}")),
        (None, None) => Ok(None),
    }
}

fn identity(chain: &[u8], key: &[u8]) -> anyhow::Result<CertifiedKey> {
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(chain).collect();
    let chain = chain.context("the client certificate is not PEM")?;
    let leaf = chain.first().context("the client certificate is not PEM")?;
    let key = PrivateKeyDer::from_pem_slice(key)
        .context("the client key is not an unencrypted key in PEM")?;
    let key = (rustls::crypto::ring::sign::any_supported_type(&key).ok())
        .or_else(|| p521::signing_key(&key))
        .context(
            "the client key is not Ed25519, P-256, P-384, P-521, or RSA of 2048 to 4096 bits",
        )?;
    // A certificate of any version holds its public key in this same encoding.
    let is_paired = (key.public_key()).is_none_or(|it| memchr::memmem::find(leaf, &it).is_some());
    ensure!(
        is_paired,
        "the client key does not belong to the client certificate"
    );
    Ok(CertifiedKey::new(chain, key))
}
