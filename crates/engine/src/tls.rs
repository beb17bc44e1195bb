//! The authorities that outgoing HTTPS trusts.

use std::io;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, ensure};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore};
use wasmtime_wasi_http::Error;

const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";

/// Certificates in PEM. They are parsed for the first connection, which most guests never make.
#[derive(Debug, Default)]
pub struct Roots {
    pem: Vec<u8>,
    config: OnceLock<Option<Arc<ClientConfig>>>,
}

impl Roots {
    /// Those in `pem` that can be used.
    pub fn new(pem: Vec<u8>) -> Self {
        Self { pem, config: OnceLock::new() }
    }

    /// The certificates in `pem`, without any key that is beside them. An error quotes nothing.
    pub fn certificates_in(pem: &[u8]) -> Result<String> {
        let text = String::from_utf8_lossy(pem);
        let blocks = text.split_inclusive(END).filter_map(|part| Some(&part[part.rfind(BEGIN)?..]));
        let kept = blocks.filter(|block| block.ends_with(END)).collect::<Vec<_>>().join("\n");
        let listed = CertificateDer::pem_slice_iter(kept.as_bytes()).flatten();
        let (good, _) = RootCertStore::empty().add_parsable_certificates(listed);
        ensure!(
            good > 0 && good == text.matches(BEGIN).count(),
            "it is not a list of certificates; give them in PEM"
        );
        Ok(kept)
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

/// Tells a certificate that is not trusted from other failures of a handshake.
pub(crate) fn classify(error: io::Error) -> Error {
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(_)) => Error::TlsCertificateError,
        _ => Error::Tls(error),
    }
}
