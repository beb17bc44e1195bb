//! `wasi:filesystem`

use wasmlsm_policy::FileKind;
use wasmtime::Result;
use wasmtime::component::Resource;
use wasmtime_wasi::filesystem::WasiFilesystemView;
use wasmtime_wasi::p2::bindings::filesystem::preopens;
use wasmtime_wasi::p2::bindings::filesystem::types::{
    self, Advice, Descriptor, DescriptorFlags, DescriptorStat, DescriptorType, DirectoryEntry,
    DirectoryEntryStream, ErrorCode, HostDescriptor, HostDirectoryEntryStream, MetadataHashValue,
    NewTimestamp, OpenFlags, PathFlags,
};
use wasmtime_wasi::p2::{DynInputStream, DynOutputStream, FsError, FsResult};

use super::unchanged;
use crate::gate::files::{Open, Outcome};
use crate::host::ComponentHost;

type Fd = Resource<Descriptor>;

/// Implements methods by calling Wasmtime's, if their verdict allows it.
macro_rules! guarded {
    ($($name:ident($($arg:ident: $type:ty),*) -> $result:ty, |$files:ident| $verdict:expr;)*) => {$(
        async fn $name(&mut self, $($arg: $type),*) -> FsResult<$result> {
            let $files = &self.files;
            let pass = $verdict?;
            let result = self.filesystem().$name($($arg),*).await;
            self.files.ended(&pass, outcome(&result))?;
            result
        }
    )*};
}

fn outcome<T>(result: &FsResult<T>) -> Outcome {
    match result.as_ref().map_err(FsError::downcast_ref) {
        Ok(_) => Outcome::Done,
        Err(Some(ErrorCode::Access)) => Outcome::Refused,
        Err(Some(ErrorCode::Io)) => Outcome::Unexplained,
        Err(_) => Outcome::Failed,
    }
}

impl HostDescriptor for ComponentHost {
    guarded! {
        read_directory(fd: Fd) -> Resource<DirectoryEntryStream>,
            |files| files.list(fd.rep());
        set_size(fd: Fd, size: u64) -> (),
            |files| files.resize(fd.rep());
        write(fd: Fd, bytes: Vec<u8>, offset: u64) -> u64,
            |files| files.overwrite(fd.rep());
        set_times(fd: Fd, accessed: NewTimestamp, modified: NewTimestamp) -> (),
            |files| files.set_times(fd.rep(), None);
        set_times_at(fd: Fd, lookup: PathFlags, path: String, accessed: NewTimestamp, modified: NewTimestamp) -> (),
            |files| files.set_times(fd.rep(), Some((&path, lookup.contains(PathFlags::SYMLINK_FOLLOW))));
        create_directory_at(fd: Fd, path: String) -> (),
            |files| files.make((fd.rep(), &path), FileKind::Dir);
        symlink_at(fd: Fd, target: String, path: String) -> (),
            |files| files.make((fd.rep(), &path), FileKind::Symlink);
        unlink_file_at(fd: Fd, path: String) -> (),
            |files| files.remove((fd.rep(), &path));
        remove_directory_at(fd: Fd, path: String) -> (),
            |files| files.remove((fd.rep(), &path));
        rename_at(fd: Fd, path: String, to_fd: Fd, to: String) -> (),
            |files| files.rename((fd.rep(), &path), (to_fd.rep(), &to));
        link_at(fd: Fd, lookup: PathFlags, path: String, to_fd: Fd, to: String) -> (),
            |files| files.link((fd.rep(), &path), (to_fd.rep(), &to));
    }

    async fn open_at(
        &mut self,
        fd: Fd,
        lookup: PathFlags,
        path: String,
        how: OpenFlags,
        flags: DescriptorFlags,
    ) -> FsResult<Fd> {
        let open = Open {
            follow: lookup.contains(PathFlags::SYMLINK_FOLLOW),
            create: how.contains(OpenFlags::CREATE),
            exclusive: how.contains(OpenFlags::CREATE | OpenFlags::EXCLUSIVE),
            truncate: how.contains(OpenFlags::TRUNCATE),
            directory: how.contains(OpenFlags::DIRECTORY),
            read: flags.contains(DescriptorFlags::READ),
            write: flags.contains(DescriptorFlags::WRITE),
            // Each stream chooses for itself.
            append: true,
        };
        let pass = self.files.open((fd.rep(), &path), open)?;
        let result = match self.files.open_to_append(&pass, open) {
            None => self.filesystem().open_at(fd, lookup, path, how, flags).await,
            Some(file) => file.map_err(FsError::from).and_then(|file| Ok(self.table.push(file)?)),
        };
        self.files.ended(&pass, outcome(&result))?;
        result.inspect(|opened| self.files.opened(opened.rep(), pass.path))
    }

    fn write_via_stream(&mut self, fd: Fd, offset: u64) -> FsResult<Resource<DynOutputStream>> {
        self.files.overwrite(fd.rep())?;
        self.filesystem().write_via_stream(fd, offset)
    }

    fn drop(&mut self, fd: Fd) -> Result<()> {
        self.files.closed(fd.rep());
        HostDescriptor::drop(&mut self.filesystem(), fd)
    }

    // These use what an open has been given, or read what Landlock lets anyone read.
    unchanged! { HostDescriptor, filesystem,
        fn read_via_stream(fd: Fd, offset: u64) -> FsResult<Resource<DynInputStream>>;
        fn append_via_stream(fd: Fd) -> FsResult<Resource<DynOutputStream>>;
    }
    unchanged! { HostDescriptor, filesystem,
        async fn read(fd: Fd, length: u64, offset: u64) -> FsResult<(Vec<u8>, bool)>;
        async fn advise(fd: Fd, offset: u64, length: u64, advice: Advice) -> FsResult<()>;
        async fn sync(fd: Fd) -> FsResult<()>;
        async fn sync_data(fd: Fd) -> FsResult<()>;
        async fn get_flags(fd: Fd) -> FsResult<DescriptorFlags>;
        async fn get_type(fd: Fd) -> FsResult<DescriptorType>;
        async fn stat(fd: Fd) -> FsResult<DescriptorStat>;
        async fn stat_at(fd: Fd, lookup: PathFlags, path: String) -> FsResult<DescriptorStat>;
        async fn readlink_at(fd: Fd, path: String) -> FsResult<String>;
        async fn is_same_object(fd: Fd, other: Fd) -> Result<bool>;
        async fn metadata_hash(fd: Fd) -> FsResult<MetadataHashValue>;
        async fn metadata_hash_at(fd: Fd, lookup: PathFlags, path: String) -> FsResult<MetadataHashValue>;
    }
}

impl HostDirectoryEntryStream for ComponentHost {
    unchanged! { HostDirectoryEntryStream, filesystem,
        async fn read_directory_entry(stream: Resource<DirectoryEntryStream>) -> FsResult<Option<DirectoryEntry>>;
    }
    unchanged! { HostDirectoryEntryStream, filesystem,
        fn drop(stream: Resource<DirectoryEntryStream>) -> Result<()>;
    }
}

impl types::Host for ComponentHost {
    unchanged! { types::Host, filesystem,
        fn convert_error_code(error: FsError) -> Result<ErrorCode>;
        fn filesystem_error_code(error: Resource<wasmtime::Error>) -> Result<Option<ErrorCode>>;
    }
}

impl preopens::Host for ComponentHost {
    fn get_directories(&mut self) -> Result<Vec<(Fd, String)>> {
        let folders = preopens::Host::get_directories(&mut self.filesystem())?;
        for (fd, name) in &folders {
            let preopen = self.world.preopens.iter().find(|preopen| preopen.name() == name);
            self.files.opened(fd.rep(), preopen.map(|preopen| preopen.path().into()));
        }
        Ok(folders)
    }
}
