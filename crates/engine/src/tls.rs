//! The certificate authorities that a guest's outgoing HTTPS requests trust, and the reasons why
//! TLS fails.

use std::error::Error as _;
use std::io;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, ensure};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{self, CertificateError, ClientConfig, InvalidMessage, RootCertStore};
use wasmlsm_policy::printable;
use wasmtime_wasi_http::Error;

use crate::connection_pool::Origin;

const PEM_BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const PEM_END: &str = "-----END CERTIFICATE-----";
/// The most characters of a failure's cause that are shown. A certificate can list thousands of
/// names.
const MAX_CAUSE_CHARS: usize = 400;

/// Trusted root certificates in PEM. They are parsed only at the first HTTPS connection, because
/// most guests never make one.
#[derive(Debug, Clone, Default)]
pub struct TlsRoots {
    pem: Arc<Vec<u8>>,
    config: Arc<OnceLock<Option<Arc<ClientConfig>>>>,
}

impl TlsRoots {
    /// Trusts the certificates in `pem`. Any that cannot be parsed are ignored.
    pub fn new(pem: Vec<u8>) -> Self {
        Self { pem: Arc::new(pem), config: Arc::default() }
    }

    /// Extracts the certificates from `pem`, and leaves out everything else, such as a private key.
    ///
    /// Fails if there is no certificate or if one is invalid. The error never quotes the input,
    /// which may be secret.
    pub fn certificates_in(pem: &[u8]) -> Result<String> {
        let text = String::from_utf8_lossy(pem);
        let blocks =
            text.split_inclusive(PEM_END).filter_map(|part| Some(&part[part.rfind(PEM_BEGIN)?..]));
        let extracted =
            blocks.filter(|block| block.ends_with(PEM_END)).collect::<Vec<_>>().join("\n");
        let parsed = CertificateDer::pem_slice_iter(extracted.as_bytes()).flatten();
        let (valid, _) = RootCertStore::empty().add_parsable_certificates(parsed);
        ensure!(
            valid > 0 && valid == text.matches(PEM_BEGIN).count(),
            "it is not a list of certificates; give them in PEM"
        );
        Ok(extracted)
    }

    pub(crate) fn connector(&self) -> Result<TlsConnector, Error> {
        let config = self.config.get_or_init(|| {
            let mut store = RootCertStore::empty();
            store.add_parsable_certificates(CertificateDer::pem_slice_iter(&self.pem).flatten());
            #[allow(
                deprecated,
                reason = "ring lacks post-quantum algorithms, but Wasmtime links it anyway"
            )]
            let builder = ClientConfig::builder_with_provider(
                rustls::crypto::ring::default_provider().into(),
            );
            let builder = builder.with_safe_default_protocol_versions().ok()?;
            Some(Arc::new(builder.with_root_certificates(store).with_no_client_auth()))
        });
        config.clone().map(TlsConnector::from).ok_or(Error::ConfigurationError)
    }
}

/// Converts a failed TLS handshake to a WASI error that distinguishes an untrusted certificate from
/// other failures.
pub(crate) fn handshake_error(error: io::Error) -> Error {
    match rustls_error(&error) {
        Some(rustls::Error::InvalidCertificate(_)) => Error::TlsCertificateError,
        _ => Error::Tls(error),
    }
}

/// Returns the TLS error that ended a request after its handshake, if there was one.
pub(crate) fn cause_of(error: &Error) -> Option<&io::Error> {
    let Error::Hyper(error) = error else { return None };
    std::iter::successors(error.source(), |&cause| cause.source())
        .filter_map(|cause| cause.downcast_ref())
        .find(|cause| rustls_error(cause).is_some())
}

/// Describes a TLS failure in one line, with a remedy for the common causes. The cause can quote
/// the peer's certificate, so it is shortened and escaped.
pub(crate) fn describe_failure(origin: &Origin, error: &io::Error) -> String {
    let mut cause = error.to_string();
    if let Some((end, _)) = cause.char_indices().nth(MAX_CAUSE_CHARS) {
        cause.replace_range(end.., "…");
    }
    let remedy = match rustls_error(error) {
        Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {
            "; if you trust the certificate's issuer, add the issuer's certificate with `ca-file`"
        }
        Some(rustls::Error::InvalidMessage(InvalidMessage::InvalidContentType)) => {
            "; the server does not speak TLS on this port, so check the URL's scheme and port"
        }
        _ => "",
    };
    format!("TLS with {origin} failed: {}{remedy}", printable(&cause))
}

fn rustls_error(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_names_in_a_peers_certificate_are_escaped_and_shortened() {
        let error = rustls::Error::InvalidCertificate(CertificateError::NotValidForNameContext {
            expected: "api.example".try_into().unwrap(),
            presented: vec!["a\nwasmlsm: denied\x1b[2J".into(), "é".repeat(10_000)],
        });
        let origin = Origin { is_https: true, host: "api.example".into(), port: 443 };
        let line = describe_failure(&origin, &io::Error::other(error));
        assert!(line.starts_with("TLS with api.example:443 failed: invalid peer certificate"));
        assert!(line.contains(r"a\u000awasmlsm: denied\u001b[2J or é"), "{line}");
        assert!(line.ends_with("é…") && line.chars().count() < 500, "{line}");
    }
}
