//! A real etcd and kube-apiserver, on a host of their own in the lab.

use std::path::{Path, PathBuf};
use std::sync::{Condvar, Mutex};

use http_body_util::BodyExt;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde::Serialize;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use super::objects::SERVICE_CIDR;
use super::process::Process;
use super::wait::{deadline, retry, setting};
use super::{Cluster, Lab, Netns};

pub const URL: &str = "https://10.0.0.2:6443";
/// Where etcd listens, inside [`ApiServer::netns`].
pub const ETCD_URL: &str = "http://127.0.0.1:2379";

/// Each user's token is its name. `admin` may do anything, `proxy` has Kubernetes' own role
/// `system:node-proxier`, and the others have only what [`ApiServer::grant`] gives them.
const TOKENS: &str = "admin,admin,1,system:masters
proxy,system:kube-proxy,2
limited,limited,3
other,other,4
";

/// A Kubernetes program, from `KUBEBUILDER_ASSETS` or else `PATH`.
pub fn asset(name: &str) -> PathBuf {
    let folder = std::env::var_os("KUBEBUILDER_ASSETS").unwrap_or_default();
    let path = Path::new(&folder).join(name);
    if path.exists() { path } else { name.into() }
}

pub fn etcd_program() -> PathBuf {
    std::env::var_os("SLUICE_ETCD").map_or_else(|| asset("etcd"), PathBuf::from)
}

/// Starting one takes seconds of CPU, so let one test cover several cases, and prefer
/// [`Manifests`](super::Manifests) where the API server is beside the point.
pub struct ApiServer {
    pub netns: Netns,
    /// Holds the kubeconfigs, and the serving certificate with its CA in `apiserver.crt`.
    pub folder: PathBuf,
    /// The server's flags. An edit takes effect at the next [`ApiServer::restart`].
    pub flags: Vec<String>,
    server: Process,
    _etcd: Process,
    client: kube::Client,
    runtime: Runtime,
    _folder: TempDir,
    _turn: Turn,
}

impl ApiServer {
    /// Starts one that holds the lab's Nodes.
    pub fn start(lab: &Lab) -> Self {
        Self::start_with(lab, &[])
    }

    /// As [`ApiServer::start`], with more flags for kube-apiserver.
    pub fn start_with(lab: &Lab, extra_flags: &[&str]) -> Self {
        let turn = Turn::take();
        let netns = lab.add_host(2);
        let temporary = TempDir::new().unwrap();
        let folder = temporary.path().to_owned();
        let key = netns.exec(
            "openssl",
            &["ecparam", "-name", "prime256v1", "-genkey", "-noout"],
            "",
        );
        std::fs::write(folder.join("accounts.key"), key).unwrap();
        std::fs::write(folder.join("tokens.csv"), TOKENS).unwrap();

        let mut etcd = netns.command(etcd_program());
        etcd.current_dir(&folder).args([
            "--unsafe-no-fsync",
            "--heartbeat-interval=20",
            "--election-timeout=100",
            &format!("--listen-client-urls={ETCD_URL}"),
            &format!("--advertise-client-urls={ETCD_URL}"),
        ]);
        let etcd = Process::spawn(etcd).quiet();
        retry(deadline(), "etcd", || {
            netns.http_get(([127, 0, 0, 1], 2379).into(), "/health")
        });

        let flags = format!(
            "--etcd-servers={ETCD_URL} --cert-dir=. --bind-address=10.0.0.2
             --advertise-address=10.0.0.2 --token-auth-file=tokens.csv --authorization-mode=RBAC
             --service-account-key-file=accounts.key --service-account-issuer={URL}
             --service-account-signing-key-file=accounts.key --endpoint-reconciler-type=none
             --service-cluster-ip-range={SERVICE_CIDR} --enable-priority-and-fairness=false"
        );
        let flags = flags.split_whitespace().chain(extra_flags.iter().copied());
        let flags: Vec<_> = flags.map(str::to_owned).collect();
        let server = spawn_server(&netns, &folder, &flags);
        retry(2 * deadline(), "the API server's port", || {
            netns.run(|| std::net::TcpStream::connect("10.0.0.2:6443"))
        });

        let runtime = netns.runtime();
        // The port opens before the certificate is written.
        let admin = write_kubeconfig(&folder, "admin");
        retry(deadline(), "the API server's certificate", || {
            std::fs::metadata(folder.join("apiserver.key"))
        });
        let api = Self {
            client: runtime.block_on(connect(&admin)),
            netns,
            folder,
            flags,
            server,
            _etcd: etcd,
            runtime,
            _folder: temporary,
            _turn: turn,
        };
        api.wait_until_ready();
        api.apply_all(lab.nodes.iter().map(|node| node.object()));
        api
    }

    /// SIGKILLs kube-apiserver. etcd keeps its data.
    pub fn stop(&mut self) {
        self.server.kill();
    }

    /// Stops it if it runs, starts it, and waits until it is ready.
    pub fn restart(&mut self) {
        self.stop();
        self.server = spawn_server(&self.netns, &self.folder, &self.flags);
        self.wait_until_ready();
    }

    fn wait_until_ready(&self) {
        retry(
            2 * deadline(),
            "the API server to be ready",
            || match self.try_request("GET", "/readyz", &Value::Null) {
                Ok((200, _)) => Ok(()),
                other => Err(other),
            },
        );
    }

    /// A kubeconfig for `admin`, `proxy`, `limited` or `other`.
    pub fn kubeconfig(&self, user: &str) -> PathBuf {
        write_kubeconfig(&self.folder, user)
    }

    /// The flag with which a program acts as the administrator.
    pub fn admin_flag(&self) -> String {
        format!("--kubeconfig={}", self.kubeconfig("admin").display())
    }

    /// Sets the RBAC rules of `limited` or `other`.
    pub fn grant(&self, user: &str, rules: Value) {
        let (group, version) = ("rbac.authorization.k8s.io", "rbac.authorization.k8s.io/v1");
        self.apply(json!({
            "apiVersion": version, "kind": "ClusterRole", "metadata": {"name": user},
            "rules": rules,
        }));
        self.apply(json!({
            "apiVersion": version, "kind": "ClusterRoleBinding", "metadata": {"name": user},
            "roleRef": {"apiGroup": group, "kind": "ClusterRole", "name": user},
            "subjects": [{"apiGroup": group, "kind": "User", "name": user}],
        }));
    }

    /// Runs kubectl as `admin`, for what it prints.
    pub fn kubectl(&self, args: &[&str]) -> String {
        let cache = format!("--cache-dir={}", self.folder.join("cache").display());
        let flags = [self.admin_flag(), cache];
        let flags = flags.each_ref().map(String::as_str);
        let kubectl = asset("kubectl");
        (self.netns).exec(kubectl.to_str().unwrap(), &[&flags, args].concat(), "")
    }

    /// A kubeconfig with a token of the service account.
    pub fn kubeconfig_of_account(&self, namespace: &str, account: &str) -> PathBuf {
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token");
        let granted = self.must("POST", &path, &json!({"spec": {}}));
        let admin = std::fs::read(self.kubeconfig("admin")).unwrap();
        let mut kubeconfig: Value = serde_json::from_slice(&admin).unwrap();
        kubeconfig["users"][0]["user"] = json!({"token": granted["status"]["token"]});
        let file = self
            .folder
            .join(format!("{namespace}.{account}.kubeconfig"));
        std::fs::write(&file, kubeconfig.to_string()).unwrap();
        file
    }

    /// Applies `manifests/crds`, and waits until both kinds are served.
    pub fn install_crds(&self) {
        let crds = concat!(env!("CARGO_MANIFEST_DIR"), "/manifests/crds");
        self.kubectl(&["create", "--validate=false", "-k", crds]);
        for plural in ["sourcerangelists", "sourcerangepolicies"] {
            let path = format!("/apis/kube-sluice.dev/v1alpha1/{plural}");
            retry(deadline(), &path, || {
                let (status, reply) = self.request("GET", &path, &Value::Null);
                (status == 200).then_some(()).ok_or(reply)
            });
        }
    }

    /// Any request, as `admin`, for its status code and body. A null `body` sends none, and a
    /// PATCH is a JSON merge patch. Any number of threads may call this at once.
    #[track_caller]
    pub fn request(&self, method: &str, path: &str, body: &Value) -> (u16, Value) {
        self.try_request(method, path, body).unwrap()
    }

    /// A GET that must succeed.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.must("GET", path, &Value::Null)
    }

    #[track_caller]
    fn must(&self, method: &str, path: &str, body: &Value) -> Value {
        let (status, reply) = self.request(method, path, body);
        assert!(status < 300, "{method} {path}: {status} {reply}");
        reply
    }

    fn try_request(&self, method: &str, path: &str, body: &Value) -> kube::Result<(u16, Value)> {
        let content_type = match method {
            "PATCH" => "application/merge-patch+json",
            _ => "application/json",
        };
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .header("content-type", content_type)
            .body(body.into_bytes().into())
            .unwrap();
        let client = self.client.clone();
        // Spawned, because only the runtime's own thread is inside the namespace.
        let exchange = self.runtime.spawn(async move {
            let response = client.send(request).await?;
            let status = response.status().as_u16();
            let bytes = response.into_body().collect().await?.to_bytes();
            let text = || String::from_utf8_lossy(&bytes).into();
            Ok((
                status,
                serde_json::from_slice(&bytes).unwrap_or_else(|_| text()),
            ))
        });
        self.runtime.block_on(exchange).unwrap()
    }
}

impl Cluster for ApiServer {
    /// Also creates the object's namespace.
    fn apply(&self, object: impl Serialize) {
        let mut object = serde_json::to_value(object).unwrap();
        name_health_check_port(&mut object);
        let path = path_of(&object);
        let written = match self.request("GET", &path, &Value::Null) {
            (200, old) => {
                object["metadata"]["resourceVersion"] = old["metadata"]["resourceVersion"].clone();
                self.must("PUT", &path, &object)
            }
            _ => {
                if let Some(name) = object["metadata"]["namespace"].as_str() {
                    // This fails, harmlessly, if the namespace exists.
                    let namespace = json!({"metadata": {"name": name}});
                    self.request("POST", "/api/v1/namespaces", &namespace);
                }
                self.must("POST", path.rsplit_once('/').unwrap().0, &object)
            }
        };
        if let Some(status) = object.get("status") {
            let mut with_status = written;
            with_status["status"] = status.clone();
            self.must("PUT", &format!("{path}/status"), &with_status);
        }
    }

    fn delete(&self, object: impl Serialize) {
        let path = path_of(&serde_json::to_value(object).unwrap());
        self.must("DELETE", &path, &Value::Null);
    }

    fn flag(&self) -> String {
        format!("--kubeconfig={}", self.kubeconfig("proxy").display())
    }
}

/// The server would pick this port at random, and could take the NodePort of a later Service. So a
/// Service that names its NodePorts gets the last of its ten.
fn name_health_check_port(object: &mut Value) {
    let spec = &object["spec"];
    let would_get_one = spec["type"] == "LoadBalancer"
        && spec["externalTrafficPolicy"] == "Local"
        && spec["healthCheckNodePort"].is_null();
    if let Some(first) = spec["ports"][0]["nodePort"].as_u64()
        && would_get_one
    {
        object["spec"]["healthCheckNodePort"] = json!(first + 9);
    }
}

/// An object's URL path.
pub fn path_of(object: &Value) -> String {
    let version = object["apiVersion"].as_str().unwrap();
    let root = if version == "v1" { "api" } else { "apis" };
    let scope = match object["metadata"]["namespace"].as_str() {
        Some(namespace) => format!("namespaces/{namespace}/"),
        None => String::new(),
    };
    let kind = object["kind"].as_str().unwrap().to_lowercase();
    let plural = match kind.strip_suffix('y') {
        Some(stem) => format!("{stem}ies"),
        None if kind == "endpoints" => kind,
        None => format!("{kind}s"),
    };
    let name = object["metadata"]["name"].as_str().unwrap();
    format!("/{root}/{version}/{scope}{plural}/{name}")
}

fn spawn_server(netns: &Netns, folder: &Path, flags: &[String]) -> Process {
    let mut command = netns.command(asset("kube-apiserver"));
    // Collecting garbage less often takes a good part off the cost of starting.
    command.current_dir(folder).args(flags).env("GOGC", "400");
    Process::spawn(command).quiet()
}

fn write_kubeconfig(folder: &Path, user: &str) -> PathBuf {
    let path = folder.join(format!("{user}.kubeconfig"));
    let cluster = json!({"server": URL, "certificate-authority": folder.join("apiserver.crt")});
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": user, "user": {"token": user}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": user}}],
        "current-context": "lab",
    });
    if !path.exists() {
        std::fs::write(&path, config.to_string()).unwrap();
    }
    path
}

async fn connect(kubeconfig: &Path) -> kube::Client {
    let file = Kubeconfig::read_from(kubeconfig).unwrap();
    let mut config = kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default())
        .await
        .unwrap();
    config.proxy_url = None;
    config.try_into().unwrap()
}

/// One of the `SLUICE_TEST_API_SERVERS` places for a running server.
struct Turn;

static RUNNING: Mutex<usize> = Mutex::new(0);
static ONE_ENDED: Condvar = Condvar::new();

impl Turn {
    fn take() -> Self {
        let places = setting("SLUICE_TEST_API_SERVERS", 3);
        let full = |running: &mut usize| *running >= places;
        *ONE_ENDED.wait_while(RUNNING.lock().unwrap(), full).unwrap() += 1;
        Self
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        *RUNNING.lock().unwrap() -= 1;
        ONE_ENDED.notify_one();
    }
}
