//! A repository's devcontainer.json, with its image, features and Compose services from a real registry.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::fakes::registry::{self, PASSWORD, Registry, USER};
use crate::lab::{Kind, Lab, Machine, Repo, assert_has, components};

/// Publishes a feature that installs the program `greet`, as the devcontainer tools do. Returns its reference.
pub(crate) fn publish_feature(machine: &Machine, registry: &Registry) -> String {
    let manifest = json!({
        "id": "greet", "version": "1.0.0",
        "options": {"word": {"type": "string", "default": "hello"}},
        "containerEnv": {"PATH": "/opt/greet:${PATH}"},
        "privileged": true,
    });
    let (address, login) = (&registry.address, BASE64_STANDARD.encode(format!("{USER}:{PASSWORD}")));
    machine.shell(&format!(
        r##"cd; mkdir feature; cd feature; echo '{manifest}' > devcontainer-feature.json
        echo 'mkdir -p /opt/greet; printf "#!/bin/sh\necho \"%s\"\n" "$WORD" > /opt/greet/greet; chmod -R a+rx /opt/greet' > install.sh
        tar -cf ../layer .; cd ..; printf '{{}}' > config
        call() {{ curl -fsS -H 'Authorization: Basic {login}' "$@"; }}
        put() {{
            digest=sha256:$(sha256sum < $1 | cut -c1-64)
            call -T $1 "$(call -X POST -w '%header{{location}}' http://{address}/v2/features/greet/blobs/uploads/)&digest=$digest"
            echo "{{\"mediaType\": \"$2\", \"digest\": \"$digest\", \"size\": $(wc -c < $1)}}"
        }}
        call -X PUT -H 'Content-Type: application/vnd.oci.image.manifest.v1+json' http://{address}/v2/features/greet/manifests/1 \
            -d "{{\"schemaVersion\": 2, \"config\": $(put config application/vnd.devcontainers), \"layers\": [$(put layer application/vnd.devcontainers.layer.v1+tar)]}}""##
    ));
    format!("{address}/features/greet:1")
}

pub(crate) fn commit_files(repo: &Repo, files: &[(&str, &str)]) {
    for (path, text) in files {
        let file = repo.folder.join(path);
        std::fs::create_dir_all(file.parent().unwrap()).and_then(|()| std::fs::write(file, text)).unwrap();
    }
    repo.commit("true");
}

#[test]
fn its_image_features_variables_commands_and_services_apply_and_nothing_widens_the_job() {
    let (image, program, lab) = (need!(components::image()), need!(registry::program()), Lab::new());
    let registry = Registry::start(&lab, &program);
    let (hub, node, repo) = lab.fleet(Kind::Docker(image), &[]);
    registry.log_in(&node);
    let devcontainer = format!(
        r#"// As an editor writes it.
        {{
            "dockerComposeFile": "compose.yml", "service": "app", "workspaceFolder": "/workspaces/app",
            "features": {{"{}": {{"word": "it's me"}}, "./late": {{}}}},
            "remoteEnv": {{"SEEN": "${{containerEnv:FROM_IMAGE}} ${{localEnv:HOME}}${{containerWorkspaceFolder}}"}},
            "postCreateCommand": "mkdir -p build; greet > build/greeting",
            "mounts": ["source=/,target=/host,type=bind"], "initializeCommand": "touch /tmp/never",
        }}"#,
        publish_feature(&hub, &registry)
    );
    let compose = format!(
        "services:\n  app:\n    build: {{context: .., dockerfile: .devcontainer/Dockerfile}}\n    environment: [DB=http://db:81]\n  \
        db:\n    image: {image}\n    command: httpd -f -p 81 -h /etc\n    privileged: true\n    healthcheck: {{test: 'curl -sf localhost:81/hosts'}}\n"
    );
    let dockerfile = format!(
        "FROM {image}\nRUN --mount=type=cache,target=/cache --mount=source=a.txt,target=/a cp /a /built\n"
    );
    commit_files(
        &repo,
        &[
            (".devcontainer/devcontainer.json", &devcontainer),
            (".devcontainer/compose.yml", &compose),
            (".devcontainer/Dockerfile", &dockerfile),
            (
                ".devcontainer/late/devcontainer-feature.json",
                &json!({"installsAfter": [format!("{}/features/greet", registry.address)]}).to_string(),
            ),
            (".devcontainer/late/install.sh", "greet > /late"),
        ],
    );
    repo.muster(&["init", "--no-run"]).exits(0).says("`mounts`");
    assert_has(&repo.shell("cat .muster.toml"), "\nimage = \"./.devcontainer/devcontainer.json\"");
    repo.commit("true");
    repo.run(&[], "true").exits(125).says("--allow-build");

    repo.ok(&["repo", "set", "--allow-build"]);
    let script =
        "cat /built /late build/greeting; echo $SEEN; curl -fsSo /dev/null $DB/hosts; test ! -e /host";
    let ran =
        repo.run(&[], script).exits(0).says("`initializeCommand`").says("`privileged` of the service db");
    assert_eq!(ran.stdout, "one\nit's me\nit's me\nyes /job/tree\n");
    repo.run(&[], "greet").exits(0).says("is up to date");
    node.await_clean();
}

#[test]
fn a_build_gets_the_content_of_lfs_files_and_submodules() {
    let (image, lab) = (need!(components::image()), Lab::new());
    need!(components::output_of("git", &["lfs", "version"]));
    let (hub, _, repo) = lab.fleet(Kind::Docker(image), &[]);
    Repo::new(&hub, "library");
    repo.commit(&format!(
        "git lfs install --local; git lfs track '*.bin'; echo large > model.bin
        git -c protocol.file.allow=always submodule add -q ../library library
        printf 'FROM {image}\\nCOPY model.bin library/docs/b.txt /copied/' > Dockerfile"
    ));
    repo.ok(&["repo", "set", "--allow-build"]);
    assert_eq!(repo.run(&["--image", "./Dockerfile"], "cat /copied/*").exits(0).stdout, "two\nlarge\n");
}
