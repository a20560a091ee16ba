# shellcheck shell=bash disable=SC2154 # tools/package sets the rest.
# Makes the container image as an OCI archive, with no Docker daemon. Needs common.sh and debian.sh.

readonly container_user=65532 container_home=/var/lib/coppice

container_base() {
    bootstrap "$lab_release" "$checkout/tools/lib/container/packages" >"$1/layer.tar"
}

# add_blob LAYOUT MEDIA_TYPE: stores stdin, and prints its descriptor.
add_blob() {
    local file=$1/blobs/sha256/new hash
    cat >"$file"
    hash=$(sha256sum <"$file" | cut -c1-64)
    jq -n --arg mediaType "application/vnd.oci.image.$2" --arg digest "sha256:$hash" \
        --argjson size "$(stat -c %s -- "$file")" '{$mediaType, $digest, $size}'
    mv -- "$file" "${file%/*}/$hash"
}

# container_config LAYER...
container_config() {
    local layer hashes=()
    for layer; do hashes+=("sha256:$(sha256sum <"$layer" | cut -c1-64)"); done
    jq -n --arg user "$container_user:$container_user" --arg home "$container_home" '{
        architecture: "amd64",
        os: "linux",
        rootfs: {type: "layers", diff_ids: $ARGS.positional},
        config: {
            User: $user,
            Env: ["PATH=/usr/bin:/usr/sbin", "HOME=\($home)", "COPPICE_HOME=\($home)",
                "COPPICE_CACHE=\($home)/cache", "COPPICE_LAB=never"],
            Entrypoint: ["/usr/lib/coppice/bin/entrypoint"],
            Cmd: ["doctor"],
            WorkingDir: $home,
            Volumes: {($home): {}},
            ExposedPorts: {"7780/tcp": {}},
        }}' --args "${hashes[@]}"
}

# make_container ROOT ARCHIVE: ROOT has the package's files, under usr.
make_container() {
    local layout=$stage/layout own=$stage/own.tar base layer layers=() config manifest
    base=$(cached container-base "$({ cat -- "$checkout/tools/lib/container/packages" && date +%G-%V; } | digest)" container_base)
    mkdir -p -- "$layout/blobs/sha256" "$stage/more$container_home"
    install -D -t "$stage/more/usr/lib/coppice/bin" -- "$checkout/tools/lib/container/entrypoint"
    tar -cf "$own" --owner=0 --group=0 --numeric-owner -C "$1" usr -C "$stage/more" usr/lib/coppice/bin/entrypoint
    tar -rf "$own" --owner="$container_user" --group="$container_user" --numeric-owner -C "$stage/more" "${container_home#/}"

    for layer in "$base/layer.tar" "$own"; do layers+=("$(gzip -1 <"$layer" | add_blob "$layout" layer.v1.tar+gzip)"); done
    config=$(container_config "$base/layer.tar" "$own" | add_blob "$layout" config.v1+json)
    manifest=$(jq -n --argjson config "$config" --jsonargs \
        '{schemaVersion: 2, mediaType: "application/vnd.oci.image.manifest.v1+json", $config, layers: $ARGS.positional}' \
        "${layers[@]}" | add_blob "$layout" manifest.v1+json)
    jq -n --argjson manifest "$manifest" --arg version "$version" '{schemaVersion: 2, manifests: [$manifest + {annotations: {
        "org.opencontainers.image.ref.name": $version, "io.containerd.image.name": "localhost/coppice:\($version)"}}]}' >"$layout/index.json"
    echo '{"imageLayoutVersion": "1.0.0"}' >"$layout/oci-layout"
    tar -cf "$2" --owner=0 --group=0 -C "$layout" oci-layout index.json blobs
}
