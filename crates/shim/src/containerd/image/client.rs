//! The calls to containerd's gRPC API that are needed to find a container's image.

use anyhow::{Context, Result, anyhow, ensure};
use containerd_client::services::v1::containers_client::ContainersClient;
use containerd_client::services::v1::content_client::ContentClient;
use containerd_client::services::v1::images_client::ImagesClient;
use containerd_client::services::v1::leases_client::LeasesClient;
use containerd_client::services::v1::snapshots::snapshots_client::SnapshotsClient;
use containerd_client::services::v1::snapshots::{
    Info, StatSnapshotRequest, UpdateSnapshotRequest,
};
use containerd_client::services::v1::{
    Container, GetContainerRequest, GetImageRequest, Image, InfoRequest, ListResourcesRequest,
    ReadContentRequest,
};
use containerd_client::tonic::transport::Channel;
use containerd_client::tonic::{Code, Request, Response, Status};
use tokio::runtime::{Builder, Runtime};

use crate::containerd::identity::Containerd;

/// A container's writable snapshot.
#[derive(Clone)]
pub struct Snapshot {
    snapshotter: String,
    pub info: Info,
}

/// A blocking client of containerd. A method returns `None` when containerd answers that the object
/// does not exist.
pub struct Client<'a> {
    namespace: &'a str,
    channel: Channel,
    runtime: Runtime,
}

impl<'a> Client<'a> {
    pub fn connect(containerd: &'a Containerd) -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let channel = runtime.block_on(containerd_client::connect(&containerd.address));
        let channel = channel.context("containerd does not answer")?;
        Ok(Self { namespace: &containerd.namespace, channel, runtime })
    }

    fn request<T>(&self, message: T) -> Result<Request<T>> {
        let mut request = Request::new(message);
        request.metadata_mut().insert("containerd-namespace", self.namespace.parse()?);
        Ok(request)
    }

    fn call<T>(
        &self,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<Option<T>> {
        match self.runtime.block_on(call) {
            Ok(response) => Ok(Some(response.into_inner())),
            Err(status) if status.code() == Code::NotFound => Ok(None),
            Err(status) => Err(status_error(&status)),
        }
    }

    pub fn container(&self, id: &str) -> Result<Container> {
        let request = self.request(GetContainerRequest { id: id.into() })?;
        let found = self.call(ContainersClient::new(self.channel.clone()).get(request))?;
        found.and_then(|found| found.container).context("containerd does not know the container")
    }

    pub fn image(&self, name: &str) -> Result<Option<Image>> {
        let request = self.request(GetImageRequest { name: name.into() })?;
        let found = self.call(ImagesClient::new(self.channel.clone()).get(request))?;
        Ok(found.and_then(|found| found.image))
    }

    pub fn snapshot(&self, container: &Container) -> Result<Option<Snapshot>> {
        let location = match &*container.snapshot_key {
            "" => self.leased_snapshotter(&container.id)?.map(|name| (name, container.id.clone())),
            key => Some((container.snapshotter.clone(), key.into())),
        };
        let Some((snapshotter, key)) = location else { return Ok(None) };
        let request =
            self.request(StatSnapshotRequest { snapshotter: snapshotter.clone(), key })?;
        let found = self.call(SnapshotsClient::new(self.channel.clone()).stat(request))?;
        Ok(found.and_then(|found| found.info).map(|info| Snapshot { snapshotter, info }))
    }

    /// Finds the snapshotter of a Docker container. Docker names no snapshot in the container's
    /// record. It keeps the snapshot in a lease, and names both the lease and the snapshot after
    /// the container's id.
    fn leased_snapshotter(&self, id: &str) -> Result<Option<String>> {
        let request = self.request(ListResourcesRequest { id: id.into() })?;
        let lease = self.call(LeasesClient::new(self.channel.clone()).list_resources(request))?;
        let resources = lease.into_iter().flat_map(|lease| lease.resources);
        Ok(resources
            .filter(|resource| resource.id == id)
            .find_map(|resource| resource.r#type.strip_prefix("snapshots/").map(String::from)))
    }

    /// Sets one label of `snapshot`, and leaves its other labels unchanged.
    pub fn label(&self, snapshot: &Snapshot, key: &str, value: &str) -> Result<()> {
        let labels = [(key.into(), value.into())].into();
        let mut update = UpdateSnapshotRequest {
            snapshotter: snapshot.snapshotter.clone(),
            info: Some(Info { name: snapshot.info.name.clone(), labels, ..Info::default() }),
            update_mask: None,
        };
        update.update_mask.get_or_insert_default().paths.push(format!("labels.{key}"));
        let request = self.request(update)?;
        let updated = self.call(SnapshotsClient::new(self.channel.clone()).update(request))?;
        updated.map(drop).context("the container's snapshot has been removed")
    }

    pub fn has_blob(&self, digest: &str) -> Result<bool> {
        let request = self.request(InfoRequest { digest: digest.into() })?;
        Ok(self.call(ContentClient::new(self.channel.clone()).info(request))?.is_some())
    }

    /// Reads the blob with `digest`, and fails if it has more than `max_size` bytes.
    pub fn read(&self, digest: &str, max_size: u64) -> Result<Option<Vec<u8>>> {
        let request =
            self.request(ReadContentRequest { digest: digest.into(), ..Default::default() })?;
        let Some(mut parts) = self.call(ContentClient::new(self.channel.clone()).read(request))?
        else {
            return Ok(None);
        };
        let mut bytes = Vec::new();
        loop {
            match self.runtime.block_on(parts.message()) {
                Ok(Some(part)) => bytes.extend(part.data),
                Ok(None) => return Ok(Some(bytes)),
                Err(status) if status.code() == Code::NotFound => return Ok(None),
                Err(status) => return Err(status_error(&status)),
            }
            ensure!(bytes.len() as u64 <= max_size, "{digest} is too large");
        }
    }
}

impl wasmlsm_spin::Blobs for Client<'_> {
    fn contains(&self, digest: &str) -> Result<bool> {
        self.has_blob(digest)
    }

    fn read(&self, digest: &str, max_size: u64) -> Result<Option<Vec<u8>>> {
        Client::read(self, digest, max_size)
    }
}

fn status_error(status: &Status) -> anyhow::Error {
    anyhow!("containerd says: {}", status.message())
}
