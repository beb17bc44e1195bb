//! Answers the calls to an interface of Spin that wasmlsm lacks, such as SQLite or MQTT.
//!
//! Each answer is built from the result type that the component itself declares, so a new version
//! of such an interface needs no change here.

use std::sync::{Arc, Once};

use wasmlsm_policy::printable;
use wasmtime::component::types::{ComponentFunc, ComponentItem};
use wasmtime::component::{LinkerInstance, ResourceType, Type, Val};
use wasmtime::{Result, bail, format_err};

use super::caller::{Caller, ServicesView};

/// The host's type for every resource of a missing interface. No call ever returns one.
enum NoResource {}

struct Missing {
    /// The text of each error.
    message: String,
    reported: Once,
}

pub fn define<T: ServicesView>(
    instance: &mut LinkerInstance<'_, T>,
    interface: &str,
    items: &[(&str, ComponentItem)],
) -> Result<()> {
    let message = format!("wasmlsm does not provide {}", printable(interface));
    let missing = Arc::new(Missing { message, reported: Once::new() });
    for (name, item) in items {
        let missing = missing.clone();
        match item {
            ComponentItem::Resource(_) => {
                instance.resource(name, ResourceType::host::<NoResource>(), |_, _| Ok(()))?;
            }
            ComponentItem::ComponentFunc(function) if function.async_() => {
                instance.func_new_concurrent(name, move |accessor, ty, _, results| {
                    let missing = missing.clone();
                    Box::pin(async move {
                        let caller = accessor.with(|mut store| store.data_mut().caller());
                        missing.answer(&caller, &ty, results)
                    })
                })?;
            }
            ComponentItem::ComponentFunc(_) => {
                instance.func_new(name, move |store, ty, _, results| {
                    missing.answer(&store.data().caller(), &ty, results)
                })?;
            }
            _ => {}
        }
    }
    Ok(())
}

impl Missing {
    fn answer(&self, caller: &Caller, function: &ComponentFunc, results: &mut [Val]) -> Result<()> {
        self.reported.call_once(|| {
            caller.warn(&format!("a call failed, because {}", self.message));
        });
        for (result, ty) in results.iter_mut().zip(function.results()) {
            let text = if matches!(ty, Type::Result(_)) { &*self.message } else { "" };
            *result = failure(&ty, text).map_err(|_| format_err!("{}", self.message))?;
        }
        Ok(())
    }
}

/// The value of type `ty` that comes closest to an error with `text`, or else an empty one. Fails
/// if it would have to contain a resource, a stream or a future.
fn failure(ty: &Type, text: &str) -> Result<Val> {
    let payload = |ty: Option<Type>| ty.map(|ty| failure(&ty, text).map(Box::new)).transpose();
    let is_general = |name: &str| name.starts_with("other") || name == "runtime-error";
    Ok(match ty {
        Type::Result(result) => Val::Result(Err(payload(result.err())?)),
        Type::Variant(variant) => {
            // Of equally good cases the last is taken, since an old interface lists `success` first.
            let cases = variant.cases();
            let case =
                cases.max_by_key(|case| (is_general(case.name), case.ty == Some(Type::String)));
            let case = case.ok_or_else(|| format_err!("the variant has no case"))?;
            Val::Variant(case.name.into(), payload(case.ty)?)
        }
        Type::Enum(cases) => {
            Val::Enum(cases.names().max_by_key(|name| is_general(name)).unwrap_or_default().into())
        }
        Type::Record(record) => {
            let fields =
                record.fields().map(|field| Ok((field.name.into(), failure(&field.ty, text)?)));
            Val::Record(fields.collect::<Result<_>>()?)
        }
        Type::Tuple(tuple) => {
            Val::Tuple(tuple.types().map(|ty| failure(&ty, text)).collect::<Result<_>>()?)
        }
        Type::String => Val::String(text.into()),
        Type::List(_) => Val::List(Vec::new()),
        Type::Option(_) => Val::Option(None),
        Type::Flags(_) => Val::Flags(Vec::new()),
        Type::Bool => Val::Bool(false),
        Type::Char => Val::Char('\0'),
        Type::S8 => Val::S8(0),
        Type::U8 => Val::U8(0),
        Type::S16 => Val::S16(0),
        Type::U16 => Val::U16(0),
        Type::S32 => Val::S32(0),
        Type::U32 => Val::U32(0),
        Type::S64 => Val::S64(0),
        Type::U64 => Val::U64(0),
        Type::Float32 => Val::Float32(0.0),
        Type::Float64 => Val::Float64(0.0),
        _ => bail!("the type has no empty value"),
    })
}
