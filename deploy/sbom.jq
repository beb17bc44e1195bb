# Turns Cargo's metadata, and the versions that hack/sbom passes, into a CycloneDX document.

def rows: split("\n") | map(split(" "));

def library($name; $version; $purl; $licence):
    {type: "library", "bom-ref": $purl, name: $name, version: $version, purl: $purl}
    + if $licence then {licenses: [{expression: $licence}]} else {} end;

def generic($name; $version; $licence): library($name; $version; "pkg:generic/\($name)@\($version)"; $licence);

# This project's crates are not on crates.io, where a package URL of the type `cargo` points.
def purl: "pkg:\(if .source then "cargo" else "generic" end)/\(.name)@\(.version | @uri)";

($checksums | rows | INDEX(.[0])) as $checksums
| ($distribution | split(" ")) as [$vendor, $release]
| (.packages | INDEX(.id) | map_values(purl)) as $purls
| {glibc: "LGPL-2.1-or-later", libseccomp: "LGPL-2.1-only", zlib: "Zlib",
   elfutils: "LGPL-3.0-or-later OR GPL-2.0-or-later", libzstd: "BSD-3-Clause OR GPL-2.0-only"} as $licences
| [
    ($libraries | rows[] as [$name, $version, $source]
        | "arch=\($architecture)&distro=\($vendor)-\($release)&upstream=\($source)" as $qualifiers
        | library($name; $version; "pkg:deb/\($vendor)/\($name)@\($version | @uri)?\($qualifiers)"; $licences[$source])),
    generic("libbpf"; $libbpf; "LGPL-2.1-only OR BSD-2-Clause"),
    generic("dbus"; $libdbus; "AFL-2.1 OR GPL-2.0-or-later"),
    generic("libgcc"; $gcc; "GPL-3.0-or-later WITH GCC-exception-3.1"),
    generic("rust-std"; $rust; "MIT OR Apache-2.0")
] as $others
| {
    bomFormat: "CycloneDX",
    specVersion: "1.6",
    version: 1,
    metadata: {
        timestamp: ($time | tonumber | todate),
        component: (
            library("wasmlsm"; $version; "pkg:generic/wasmlsm@\($version)?arch=\($architecture)"; "Apache-2.0")
            | .type = "application")
    },
    components: ($others + [
        .packages[]
        # Old crates write a choice of licences with a slash.
        | library(.name; .version; purl; .license | if . then gsub(" */ *"; " OR ") else . end)
            + if .source then {hashes: [{alg: "SHA-256", content: $checksums["\(.name)@\(.version)"][1]}]} else {} end
    ]),
    dependencies: [
        {
            ref: "pkg:generic/wasmlsm@\($version)?arch=\($architecture)",
            dependsOn: [(.packages[] | select(.name | IN("wasmlsm", "containerd-shim-wasmlsm-v1", "wasmlsm-agent")) | purl), $others[].purl]
        },
        (.resolve.nodes[] | select($purls[.id]) | {
            ref: $purls[.id],
            dependsOn: [.deps[] | select(any(.dep_kinds[]; .kind == null)) | $purls[.pkg] // empty] | unique
        })
    ]
}
