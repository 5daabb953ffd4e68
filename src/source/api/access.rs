//! Where the API server is, and who we are to it.

use std::env;
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, anyhow, ensure};
use http::Uri;
use kube::Config;
use kube::config::{InClusterError, Kubeconfig, KubeconfigError};

use super::{ApiSettings, proxy};

/// The flags of a command that reads the cluster, with kubectl's meanings.
#[derive(Debug, Clone, Default, clap::Args)]
pub struct ClusterArgs {
    /// The kubeconfig to use [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The context of the kubeconfig to use [default: its current context]
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
}

#[derive(Debug, Clone)]
pub struct Access {
    source: Source,
    context: Option<String>,
    master: Option<String>,
}

#[derive(Debug, Clone)]
enum Source {
    File(PathBuf),
    ServiceAccount,
    /// Wherever kubectl would look.
    Usual,
}

impl From<&ClusterArgs> for Access {
    fn from(args: &ClusterArgs) -> Self {
        Self {
            source: args.kubeconfig.clone().map_or(Source::Usual, Source::File),
            context: args.context.clone(),
            master: None,
        }
    }
}

impl From<&ApiSettings> for Access {
    fn from(settings: &ApiSettings) -> Self {
        let kubeconfig = settings.kubeconfig.clone();
        Self {
            source: kubeconfig.map_or(Source::ServiceAccount, Source::File),
            context: None,
            master: settings.master.clone(),
        }
    }
}

impl Access {
    /// Reads the files as they are now.
    pub fn load(&self) -> anyhow::Result<Config> {
        let mut config = self.read()?;
        let named = config.proxy_url.as_ref().map(Uri::to_string);
        let variable = |name: &str| env::var(name).ok();
        config.proxy_url = proxy::choose(&config.cluster_url, named.as_deref(), variable)?;
        Ok(config)
    }

    /// The result names a proxy only if a kubeconfig does.
    fn read(&self) -> anyhow::Result<Config> {
        let master = self.master.as_deref().map(parse_master).transpose()?;
        match &self.source {
            Source::File(path) => Kubeconfig::read_from(path)
                .and_then(|file| self.select(file, master))
                .map_err(|error| anyhow!("cannot use the kubeconfig {path:?}: {error}")),
            Source::ServiceAccount => service_account(master),
            Source::Usual => match usual_kubeconfig() {
                Ok(None) if self.context.is_none() => Config::incluster().map_err(|_| {
                    anyhow!(
                        "no cluster to read: pass --kubeconfig, set KUBECONFIG, or write \
                         ~/.kube/config"
                    )
                }),
                found => found
                    .and_then(|file| self.select(file.unwrap_or_default(), master))
                    .map_err(|error| anyhow!("cannot use the kubeconfig: {error}")),
            },
        }
    }

    fn select(&self, mut file: Kubeconfig, master: Option<Uri>) -> Result<Config, KubeconfigError> {
        file.current_context = self.context.clone().or(file.current_context);
        if let Some(master) = master {
            for cluster in file.clusters.iter_mut().flat_map(|c| &mut c.cluster) {
                cluster.server = Some(master.to_string());
            }
        }
        // `kube` would fill an empty `proxy-url` from the environment, without regard to NO_PROXY.
        const UNNAMED: &str = "http://unnamed.invalid/";
        for cluster in file.clusters.iter_mut().flat_map(|c| &mut c.cluster) {
            cluster.proxy_url.take_if(|url| url.is_empty());
            cluster.proxy_url.get_or_insert_with(|| UNNAMED.into());
        }
        let mut config = Config::try_from(file)?;
        config.proxy_url.take_if(|url| *url == UNNAMED);
        Ok(config)
    }

    /// Whether `server` looks like the address of the `kubernetes` Service, which works only
    /// while a proxy's rules are in the kernel. The kubelet sets both variables to that address,
    /// and an operator who knows a better one overrides only `KUBERNETES_SERVICE_HOST`.
    pub fn is_cluster_ip(&self, server: &Uri) -> bool {
        let host = server.host().map(|host| host.trim_matches(['[', ']']));
        match env::var("KUBERNETES_PORT_443_TCP_ADDR") {
            Ok(cluster_ip) => host == Some(&cluster_ip),
            Err(_) => matches!(self.source, Source::ServiceAccount) && self.master.is_none(),
        }
    }
}

/// As kubectl does, skips the files in `KUBECONFIG` that do not exist.
fn usual_kubeconfig() -> Result<Option<Kubeconfig>, KubeconfigError> {
    let paths: Vec<PathBuf> = match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => env::split_paths(&list).collect(),
        None => Vec::from_iter(env::home_dir().map(|home| home.join(".kube/config"))),
    };
    let mut merged = None;
    for path in paths {
        match Kubeconfig::read_from(path) {
            Err(KubeconfigError::ReadConfig(error, _)) if error.kind() == ErrorKind::NotFound => {}
            file => merged = Some(Kubeconfig::merge(merged.unwrap_or_default(), file?)?),
        }
    }
    Ok(merged)
}

fn service_account(master: Option<Uri>) -> anyhow::Result<Config> {
    let Some(master) = master else {
        return Config::incluster().map_err(|error| match error {
            InClusterError::ReadEnvironmentVariable(_) => anyhow!(
                "nothing to read Services from: pass --kubeconfig or --manifests, or run in a pod"
            ),
            error => anyhow!("cannot use the pod's service account: {error}"),
        });
    };
    // Outside a pod there is no identity to present, and a token is never sent in the clear.
    let mut config = match Config::incluster_dns() {
        Ok(config) if master.scheme_str() == Some("https") => config,
        _ => Config::new(master.clone()),
    };
    config.cluster_url = master;
    Ok(config)
}

fn parse_master(text: &str) -> anyhow::Result<Uri> {
    let expected = || format!("--master {text:?} is not a URL such as https://192.0.2.1:6443");
    let scheme = if text.contains("://") { "" } else { "https://" };
    let url: Uri = format!("{scheme}{text}").parse().with_context(expected)?;
    ensure!(
        matches!(url.scheme_str(), Some("http" | "https")),
        expected()
    );
    Ok(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn server(context: Option<&str>, master: Option<&str>) -> anyhow::Result<String> {
        let file = tempfile::NamedTempFile::new()?;
        let kubeconfig = "
            current-context: a
            clusters:
            - {name: a, cluster: {server: 'https://a.example'}}
            - {name: b, cluster: {server: 'https://b.example'}}
            - {name: blank, cluster: {}}
            contexts:
            - {name: a, context: {cluster: a}}
            - {name: b, context: {cluster: b}}
            - {name: blank, context: {cluster: blank}}";
        std::fs::write(&file, kubeconfig)?;
        let access = Access {
            source: Source::File(file.path().into()),
            context: context.map(Into::into),
            master: master.map(Into::into),
        };
        Ok(access.load()?.cluster_url.to_string())
    }

    #[test]
    fn a_named_context_beats_the_current_one() {
        assert_eq!(server(None, None).unwrap(), "https://a.example/");
        assert_eq!(server(Some("b"), None).unwrap(), "https://b.example/");
        let error = server(Some("typo"), None).unwrap_err().to_string();
        assert!(error.contains("typo"), "{error}");
    }

    #[test]
    fn master_replaces_or_supplies_the_server() {
        for context in ["a", "blank"] {
            let found = server(Some(context), Some("192.0.2.1:6443"));
            assert_eq!(found.unwrap(), "https://192.0.2.1:6443/");
        }
    }

    #[test]
    fn a_master_that_is_no_web_address_is_refused() {
        for master in ["tcp://192.0.2.1", "two words", "https://"] {
            let error = server(None, Some(master)).unwrap_err().to_string();
            assert!(error.contains("--master"), "{error}");
        }
    }
}
