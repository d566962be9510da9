//! The Dockerfile's stages, on the stand-in base images of `tests/base-images`.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use pidcap_tests::{project, run, sh};

use super::{start_engine, tool};
use crate::scratch;

pub const IMAGE: &str = "pidcap-lab";

/// Builds `IMAGE` once, from a copy of the checkout without its build outputs. Returns that copy's directory.
pub fn build_image() -> &'static Path {
    static SOURCE_DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| {
        start_engine();
        run(Command::new(project("tests/base-images")).arg("load").arg(scratch("base-images")));
        let source_directory = scratch("source");
        sh(&format!(
            "set -o pipefail
             tar -C {:?} --exclude=.git --exclude=target --exclude='./lab/archive*' -c . | tar -C {source_directory:?} -x",
            project("")
        ));
        let build_log = run(tool("docker-compose").current_dir(&source_directory).args(["--progress=plain", "build"]));
        fs::write(scratch("base-images").join("build.log"), build_log).unwrap();
        source_directory
    });
    &SOURCE_DIRECTORY
}

#[test]
fn the_image_builds_on_a_toolchain_without_rustfmt() {
    build_image();
    let rustfmt = Command::new("docker").args(["run", "--rm", "rust:1.95-bookworm", "rustfmt"]).output().unwrap();
    assert_eq!(rustfmt.status.code(), Some(1), "the stand-in must have rustup's proxy, which fails: {rustfmt:?}");
    assert!(sh(&format!("docker run --rm {IMAGE} pidcap-probe --version")).contains(env!("CARGO_PKG_VERSION")));
}

#[test]
fn the_enricher_stage_has_a_job_that_the_flink_user_can_run() {
    // Compose builds this stage too, since its builder has the cached `build` stage.
    let compose_file = scratch("enricher-image").join("compose.json");
    let service =
        serde_json::json!({"image": "pidcap-enricher", "build": {"context": build_image(), "target": "enricher"}});
    fs::write(&compose_file, serde_json::json!({"services": {"enricher": service}}).to_string()).unwrap();
    run(tool("docker-compose").arg("--file").arg(compose_file).arg("build"));
    let help = sh(
        "docker run --rm pidcap-enricher java -cp 'lib/*:usrlib/pidcap-enricher.jar' pidcap.enricher.Enricher --help",
    );
    assert!(help.contains("--brokers"), "{help}");
}
