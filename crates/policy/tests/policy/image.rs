//! The policy that an image carries, and the settings that accept, ignore or forbid it.

use std::path::Path;

use wasmlsm_policy::image::{self, ImagePolicy};
use wasmlsm_policy::node::Config;
use wasmlsm_policy::{BuiltIn, CONTAINER_NAME, POD_NAMESPACE, Policy, Request, Rights};

use crate::{assert_refused, texts};

const CARRIED: &str = "
name: carried
allow: {fs: ['/srv:ro', 'out/*.log:W']}
deny: {fs: ['/srv/key:*']}";

/// Admits the container `app` of a pod in the namespace `team`, whose image carries [`CARRIED`].
fn admit(config: &str, annotations: &[(&str, &str)]) -> Result<Policy, String> {
    let config = Config::parse("config", config, &BuiltIn).map_err(|errors| errors.to_string())?;
    let keys = Vec::from_iter(annotations.iter().map(|(key, _)| format!("wasmlsm.io/{key}")));
    let pairs = keys.iter().zip(annotations).map(|(key, (_, value))| (&**key, *value));
    let pairs = pairs.chain([(CONTAINER_NAME, "app"), (POD_NAMESPACE, "team")]);
    let request = Request::parse(pairs, None, &BuiltIn).map_err(|errors| errors.to_string())?;
    let carried = image::parse_policy("image", CARRIED.as_bytes(), None).unwrap().unwrap();
    let request = request.with_image_policy(carried, Path::new("/work"));
    config.admit(request, None).map_err(|refusal| refusal.to_string())
}

#[test]
fn the_narrowest_setting_decides_unless_one_forbids() {
    let (accept, ignore) = (("image-policy", " Accept "), ("image-policy", "ignore"));
    for (config, annotations, is_accepted) in [
        ("", &[][..], false),
        ("", &[accept], true),
        ("", &[accept, ("image-policy.app", "ignore")], false),
        ("", &[("image-policy.other", "accept")], false),
        ("image-policy = 'ignore'", &[("image-policy.app", "accept")], true),
        ("image-policy = 'accept'", &[], true),
        ("image-policy = 'accept'", &[ignore], false),
        ("namespaces.team.image-policy = 'accept'", &[], true),
        ("namespaces.other.image-policy = 'accept'", &[], false),
        ("namespaces.other.image-policy = 'forbid'", &[accept], true),
        ("image-policy = 'accept'\nnamespaces.team.image-policy = 'ignore'", &[], false),
        ("image-policy = 'accept'\nnamespaces.team.image-policy = 'forbid'", &[], false),
        ("image-policy = 'forbid'\nnamespaces.team.image-policy = 'accept'", &[], false),
    ] {
        let count = admit(config, annotations).unwrap().rule_count();
        assert_eq!(count, if is_accepted { 3 } else { 0 }, "{config} with {annotations:?}");
    }
    for config in ["image-policy = 'forbid'", "namespaces.team.image-policy = 'forbid'"] {
        assert_refused(admit(config, &[accept]), "this node does not allow it");
    }
    assert_refused(admit("", &[("image-policy", "forbid")]), "use one of: ignore, accept");
    assert_refused(admit("image-policy = true", &[]), "use one of: ignore, accept, forbid");
}

#[test]
fn an_accepted_policy_is_bounded_and_merged_like_the_deployers() {
    let accept = ("image-policy", "accept");
    let inline = ("policy-inline", "{name: deployed, allow: {fs: '/data:R'}}");
    let policy =
        admit("default-policy = 'container'\nceiling = 'none'", &[accept, inline]).unwrap();
    assert_eq!(texts(&policy.allow.fs), ["/data:R", "/srv:ro", "out/*.log:W"]);
    assert_eq!((policy.name.as_deref(), policy.ceilings.len()), (Some("deployed"), 1));

    let policy = admit("default-policy = 'container'", &[accept]).unwrap();
    assert_eq!((policy.name.as_deref(), policy.allow.net.len()), (Some("carried"), 0));
}

#[test]
fn an_ignored_policy_still_says_what_it_would_grant() {
    let policy = admit("", &[("mode", "audit")]).unwrap();
    let ImagePolicy::Ignored(ignored) = policy.image_policy else { panic!("it is not ignored") };
    for (path, rights, is_granted) in [
        ("/srv/page", Rights::READ, true),
        ("/srv/page", Rights::W, false),
        ("/srv/key", Rights::READ, false),
        ("/srv2", Rights::READ, false),
        ("/work/out/a.log", Rights::W, true),
        ("/work/out/*", Rights::W, false),
    ] {
        assert_eq!(ignored.grants(Path::new(path), rights), is_granted, "{path}");
    }
}

#[test]
fn aliases_count_towards_the_size_limit_of_an_images_policy() {
    let parse = |aliases| {
        let text =
            format!("allow: {{fs: [&a '{}'{}]}}", "/a:R;".repeat(200), ", *a".repeat(aliases));
        image::parse_policy("image", text.as_bytes(), None).map_err(|errors| errors.to_string())
    };
    assert_eq!(parse(1).unwrap().unwrap().rule_count(), 400);
    assert_refused(parse(80), "at most 64 KiB");
}
