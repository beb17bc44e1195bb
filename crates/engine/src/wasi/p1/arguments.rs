//! Reads a call's arguments from the guest's memory, and passes routed paths on to Wasmtime.
//!
//! Wasmtime reads a path from the memory that it is given, and a routed path is not in the guest's.
//! A call that takes a path therefore runs against a [`CallMemory`], which contains only the strings
//! that the gate has seen and room for the result.

use wasmlsm_longpath::MAX_PATH;
use wasmtime::Result;
use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode;
use wiggle::{GuestMemory, GuestPtr};

use crate::gate::Route;

/// The alignment that the results of WASI 0.1 need.
const RESULT_ALIGNMENT: usize = 8;

/// Reinterprets a Wasm `i32` argument as the unsigned descriptor, pointer or length that it is.
pub(super) fn as_u32(value: i32) -> u32 {
    value.cast_unsigned()
}

/// The guest's memory, from which the gate reads a call's arguments.
pub(super) struct GuestArguments<'a>(pub &'a [u8]);

impl GuestArguments<'_> {
    pub fn string(&self, start: i32, length: i32) -> Result<&str, ErrorCode> {
        let rest = self.0.get(as_u32(start) as usize..);
        let bytes = rest.and_then(|rest| rest.get(..as_u32(length) as usize));
        match bytes.ok_or(ErrorCode::Invalid)? {
            bytes if bytes.len() > MAX_PATH => Err(ErrorCode::NameTooLong),
            bytes => str::from_utf8(bytes).map_err(|_| ErrorCode::IllegalByteSequence),
        }
    }

    /// The start and length of each buffer in an array of `iovec`s. The array ends early if it
    /// reaches beyond the memory.
    pub fn buffers(&self, list: i32, count: i32) -> impl Iterator<Item = (u32, u32)> {
        let (words, _) = self.0.get(as_u32(list) as usize..).unwrap_or_default().as_chunks::<4>();
        let pairs = words.as_chunks::<2>().0.iter().take(as_u32(count) as usize);
        pairs.map(|[start, length]| (u32::from_le_bytes(*start), u32::from_le_bytes(*length)))
    }

    pub fn total_length(&self, list: i32, count: i32) -> u64 {
        self.buffers(list, count).map(|(_, length)| u64::from(length)).sum()
    }

    /// The first buffer that is not empty, which is the only one that Wasmtime uses in one call.
    pub fn first_buffer(&self, list: i32, count: i32) -> GuestPtr<[u8]> {
        let first = self.buffers(list, count).find(|(_, length)| *length > 0);
        GuestPtr::new(first.unwrap_or_default())
    }
}

/// The memory that Wasmtime sees in place of the guest's during one call.
#[derive(Default)]
pub(super) struct CallMemory(Vec<u8>);

impl CallMemory {
    /// Adds `text`, and returns its start and length.
    pub fn add_string(&mut self, text: &str) -> Result<(i32, i32)> {
        let start = self.0.len().try_into()?;
        self.0.extend(text.as_bytes());
        Ok((start, text.len().try_into()?))
    }

    /// Adds the path of `route`, and returns the descriptor, start and length that stand for it.
    pub fn add_route(&mut self, route: &Route) -> Result<(i32, i32, i32)> {
        let (start, length) = self.add_string(&route.path)?;
        Ok((route.fd.cast_signed(), start, length))
    }

    /// Adds room for a result, and returns its start. Nothing may be added afterwards, because
    /// Wasmtime checks the alignment of the result's address on the host.
    pub fn add_result(&mut self, size: u32) -> Result<i32> {
        let end = self.0.len();
        self.0.resize(end + RESULT_ALIGNMENT + size as usize, 0);
        let address = self.0[end..].as_ptr().addr();
        Ok((end + address.next_multiple_of(RESULT_ALIGNMENT) - address).try_into()?)
    }

    pub fn view(&mut self) -> GuestMemory<'_> {
        GuestMemory::Unshared(&mut self.0)
    }

    /// Copies `size` bytes from `start` to `destination` in the `guest`'s memory.
    pub fn copy_result(
        &mut self,
        (start, size): (i32, u32),
        guest: &mut GuestMemory<'_>,
        destination: i32,
    ) -> Result<()> {
        let result = self.view().to_vec(GuestPtr::<[u8]>::new((as_u32(start), size)))?;
        Ok(guest.copy_from_slice(&result, GuestPtr::new((as_u32(destination), size)))?)
    }
}
