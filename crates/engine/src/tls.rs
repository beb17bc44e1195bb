//! The certificate authorities that a guest's outgoing HTTPS requests trust.

use std::io;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, ensure};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore};
use wasmtime_wasi_http::Error;

const PEM_BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const PEM_END: &str = "-----END CERTIFICATE-----";

/// Trusted root certificates in PEM. They are parsed only at the first HTTPS connection, because
/// most guests never make one.
#[derive(Debug, Default)]
pub struct TlsRoots {
    pem: Vec<u8>,
    config: OnceLock<Option<Arc<ClientConfig>>>,
}

impl TlsRoots {
    /// Trusts the certificates in `pem`. Any that cannot be parsed are ignored.
    pub fn new(pem: Vec<u8>) -> Self {
        Self { pem, config: OnceLock::new() }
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
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(_)) => Error::TlsCertificateError,
        _ => Error::Tls(error),
    }
}
