use std::{env, error::Error, fs, path::PathBuf, process::Command};

/// Puts the system's static libraries first in the linker's path, so that one binary runs on any distribution.
fn link_statically() -> Result<(), Box<dyn Error>> {
    let folder = PathBuf::from(env::var("OUT_DIR")?);
    for library in ["libpcap.a", "libelf.a", "libz.a", "libssl.a", "libcrypto.a"] {
        let found = String::from_utf8(Command::new("cc").arg(format!("-print-file-name={library}")).output()?.stdout)?;
        fs::copy(found.trim(), folder.join(library))
            .map_err(|error| format!("cannot find {library} ({error}): install the package that has it"))?;
        println!("cargo::rerun-if-changed={}", found.trim());
    }
    println!("cargo::rustc-link-search=native={}", folder.display());
    // libpcap only compiles filters here, and these capture methods would bring further libraries.
    for method in ["dbus", "rdmasniff"] {
        println!("cargo::rustc-link-arg=-Wl,--defsym={method}_create=0,--defsym={method}_findalldevs=0");
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=src/bpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    // Debian keeps asm/types.h where a compiler for BPF does not look.
    let asm_headers = format!("-I/usr/include/{}-linux-gnu", env::var("CARGO_CFG_TARGET_ARCH")?);
    libbpf_cargo::SkeletonBuilder::new()
        .source("src/bpf/probe.bpf.c")
        .clang(env::var("CLANG").unwrap_or("clang-19".into()))
        .clang_args(["-mcpu=v3", "-Wall", "-Werror", &asm_headers])
        // An empty path skips formatting. rustup's minimal profile has only a proxy for rustfmt, which fails.
        .rustfmt("")
        .build_and_generate(PathBuf::from(env::var("OUT_DIR")?).join("probe.skel.rs"))?;
    link_statically()
}
