//! Connects to the API server as kubectl would.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::NamespaceResourceScope;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, Resource};

/// kubectl passes its flags to a plugin without reading them, so the usual ones are repeated here.
#[derive(clap::Args)]
pub struct Flags {
    /// The namespace. The default is that of the current context
    #[arg(long, short, global = true, value_name = "NAME")]
    namespace: Option<String>,
    /// Use this context of the kubeconfig
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// Use this kubeconfig instead of $KUBECONFIG or ~/.kube/config
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Impersonate this user
    #[arg(long = "as", global = true, value_name = "USER")]
    user: Option<String>,
    /// How long to wait for each answer
    #[arg(long, global = true, value_name = "DURATION", default_value = "30s")]
    timeout: humantime::Duration,
}

/// A connection to the API server, for one namespace.
pub struct Cluster {
    pub client: Client,
    pub timeout: Duration,
}

impl Flags {
    pub async fn connect(self) -> Result<Cluster> {
        let Self { namespace, context, kubeconfig, user, timeout } = self;
        let options = KubeConfigOptions { context, ..KubeConfigOptions::default() };
        let mut config = match kubeconfig {
            Some(file) => {
                Config::from_custom_kubeconfig(Kubeconfig::read_from(file)?, &options).await?
            }
            None if options.context.is_some() => Config::from_kubeconfig(&options).await?,
            None => Config::infer().await.context("cannot find a cluster; set KUBECONFIG")?,
        };
        config.default_namespace = namespace.unwrap_or(config.default_namespace);
        config.auth_info.impersonate = user.or(config.auth_info.impersonate);
        config.read_timeout = Some(timeout.into());
        Ok(Cluster { client: config.try_into()?, timeout: timeout.into() })
    }
}

impl Cluster {
    pub fn namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// The objects of one kind in the namespace.
    pub fn api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        Api::default_namespaced(self.client.clone())
    }
}

/// Reduces a refusal to the API server's message, which is what kubectl prints.
pub fn plain(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow!("{}", status.message),
        other => other.into(),
    }
}
