openapi: 3.1.0
info:
  title: Coppice
  version: 0.1.0
  license: {name: Apache-2.0, identifier: Apache-2.0}
  description: >-
    The routes under /v1 of coppice-vmm's Unix socket. In a request, a null is the same as an absent
    field and an empty body the same as {}. Pages and blocks are 4 KiB. Limits are in limits.md.
servers: [{url: 'http://localhost'}]

paths:
  /v1/sandboxes:
    post:
      operationId: createSandbox
      summary: Create a sandbox
      description: The first use of an image in a machine shape boots it. Unless suspended, waits for a place to run.
      requestBody:
        content: {application/json: {schema: {$ref: '#/components/schemas/CreateRequest'}}}
      responses:
        '200':
          description: The new sandbox.
          content: {application/json: {schema: {$ref: '#/components/schemas/Sandbox'}}}
        default: {$ref: '#/components/responses/Error'}
    get:
      operationId: listSandboxes
      summary: List the sandboxes
      responses:
        '200':
          description: Oldest first.
          content: {application/json: {schema: {$ref: '#/components/schemas/Sandboxes'}}}
        default: {$ref: '#/components/responses/Error'}
  /v1/sandboxes/{id}:
    parameters: [{$ref: '#/components/parameters/Id'}]
    get:
      operationId: getSandbox
      summary: Describe a sandbox
      responses:
        '200':
          description: The sandbox.
          content: {application/json: {schema: {$ref: '#/components/schemas/Sandbox'}}}
        default: {$ref: '#/components/responses/Error'}
    delete:
      operationId: deleteSandbox
      summary: End a sandbox and its calls, and free the unnamed snapshots that only it held
      responses:
        '204': {description: Done.}
        default: {$ref: '#/components/responses/Error'}
  /v1/sandboxes/{id}/exec:
    parameters: [{$ref: '#/components/parameters/Id'}]
    post:
      operationId: exec
      summary: Run a call
      description: Wakes the sandbox. Closing the connection kills the call, and undoes it if it is atomic.
      parameters: [{$ref: '#/components/parameters/Upgrade'}]
      requestBody:
        content: {application/json: {schema: {$ref: '#/components/schemas/ExecRequest'}}}
      responses:
        '101': {$ref: '#/components/responses/Stream'}
        '200':
          description: The call ended, well or not.
          content: {application/json: {schema: {$ref: '#/components/schemas/Outcome'}}}
        default: {$ref: '#/components/responses/Error'}
  /v1/sandboxes/{id}/processes:
    parameters: [{$ref: '#/components/parameters/Id'}]
    post:
      operationId: startProcess
      summary: Start a call in the background
      description: It cannot be atomic. Its time limit and other limits still hold.
      requestBody:
        content: {application/json: {schema: {$ref: '#/components/schemas/ExecRequest'}}}
      responses:
        '200':
          description: It has started.
          content: {application/json: {schema: {type: object, required: [id], properties: {id: {type: integer}}}}}
        default: {$ref: '#/components/responses/Error'}
    get:
      operationId: listProcesses
      summary: List background processes, running calls, and calls that left processes behind
      responses:
        '200':
          description: Oldest first.
          content: {application/json: {schema: {$ref: '#/components/schemas/Processes'}}}
        default: {$ref: '#/components/responses/Error'}
  /v1/sandboxes/{id}/processes/{process}:
    parameters: [{$ref: '#/components/parameters/Id'}, {$ref: '#/components/parameters/Process'}]
    delete:
      operationId: removeProcess
      summary: Kill a process and all that it started, and forget it
      responses:
        '204': {description: Done.}
        default: {$ref: '#/components/responses/Error'}
  /v1/sandboxes/{id}/processes/{process}/signal:
    parameters: [{$ref: '#/components/parameters/Id'}, {$ref: '#/components/parameters/Process'}]
    post:
      operationId: signalProcess
      summary: Send a signal to a process and all that it started
      requestBody:
        content: {application/json: {schema: {$ref: '#/components/schemas/SignalRequest'}}}
      responses:
        '204': {description: Sent.}
        default: {$ref: '#/components/responses/Error'}
  /v1/sandboxes/{id}/processes/{process}/attach:
    parameters: [{$ref: '#/components/parameters/Id'}, {$ref: '#/components/parameters/Process'}]
    post:
      operationId: attach
      summary: Read a process's log and feed its input, until it ends
      description: A timeout or a closed connection only lets go of it.
      parameters: [{$ref: '#/components/parameters/Upgrade'}]
      requestBody:
        content: {application/json: {schema: {$ref: '#/components/schemas/AttachRequest'}}}
      responses:
        '101': {$ref: '#/components/responses/Stream'}
        '200':
          description: The process ended, or the wait timed out.
          content: {application/json: {schema: {$ref: '#/components/schemas/Outcome'}}}
        default: {$ref: '#/components/responses/Error'}
  /v1/sandboxes/{id}/code:
    parameters: [{$ref: '#/components/parameters/Id'}]
    post:
      operationId: runCode
      summary: Run a cell in an interpreter that keeps its state
      description: Closing the connection interrupts the cell, and undoes it if it is atomic.
      requestBody:
        content: {application/json: {schema: {$ref: '#/components/schemas/CodeRequest'}}}
      responses:
        '200':
          description: The cell ended, well or not.
          content: {application/json: {schema: {$ref: '#/components/schemas/CodeOutcome'}}}
        default: {$ref: '#/components/responses/Error'}
  /v1/sandboxes/{id}/tools/{name}:
    parameters:
      - {$ref: '#/components/parameters/Id'}
      - {name: name, in: path, required: true, description: Its name in the policy., schema: {type: string}}
      - {name: fork, in: query, description: Run it in a throwaway fork., schema: {type: boolean, default: false}}
      - {name: encoding, in: query, description: Of stdout and stderr., schema: {enum: [utf8, base64], default: utf8}}
    post:
      operationId: callTool
      summary: Call a tool, on the tier and with the grants that the policy gives it
      description: Closing the connection stops the tool, and undoes it if it is atomic.
      requestBody:
        description: The tool's input as it is, up to 16 MiB.
        content: {'*/*': {}}
      responses:
        '200':
          description: The tool ended, well or not.
          content: {application/json: {schema: {$ref: '#/components/schemas/ToolOutcome'}}}
        default: {$ref: '#/components/responses/Error'}
  /v1/sandboxes/{id}/files:
    parameters:
      - {$ref: '#/components/parameters/Id'}
      - {name: path, in: query, required: true, description: 'Absolute, or relative to where a call starts.', schema: {type: string}}
      - {name: user, in: query, description: 'Who reads or writes it, as for a call.', schema: {type: string}}
      - {name: format, in: query, schema: {enum: [raw, tar], default: raw}}
    get:
      operationId: readFile
      summary: Read a regular file, or any file or folder as a tar archive
      responses:
        '200':
          description: In chunks if it is over 1 MiB. A failure after that leaves out the last chunk.
          content: {application/octet-stream: {}}
        default: {$ref: '#/components/responses/Error'}
    put:
      operationId: writeFile
      summary: Replace a file, or unpack a tar archive in a folder
      parameters:
        - {name: mode, in: query, description: 'In octal. By default the old file''s, or 644.', schema: {type: string, pattern: '^[0-7]+$'}}
      requestBody:
        description: Of any size, with a Content-Length or in chunks.
        content: {application/octet-stream: {}}
      responses:
        '204': {description: Done.}
        default: {$ref: '#/components/responses/Error'}
  /v1/sandboxes/{id}/ports/{port}:
    parameters:
      - {$ref: '#/components/parameters/Id'}
      - {name: port, in: path, required: true, schema: {type: integer, minimum: 1, maximum: 65535}}
    post:
      operationId: connect
      summary: Make a TCP connection to the guest's localhost
      description: It has only the streaming form, whose stdin and stdout are the connection's bytes.
      parameters: [{$ref: '#/components/parameters/Upgrade'}]
      responses:
        '101': {$ref: '#/components/responses/Stream'}
        default: {$ref: '#/components/responses/Error'}
  /v1/sandboxes/{id}/network:
    parameters: [{$ref: '#/components/parameters/Id'}]
    put:
      operationId: setNetwork
      summary: Change what a sandbox may reach, and reset the connections that it no longer may have
      requestBody:
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              required: [network]
              properties:
                network: {$ref: '#/components/schemas/Network'}
                add: {type: [boolean, 'null'], description: 'Keep what it may reach already.'}
      responses:
        '200':
          description: The sandbox.
          content: {application/json: {schema: {$ref: '#/components/schemas/Sandbox'}}}
        default: {$ref: '#/components/responses/Error'}
  /v1/sandboxes/{id}/lease:
    parameters: [{$ref: '#/components/parameters/Id'}]
    delete:
      operationId: detach
      summary: Free a sandbox from its lease, if it has one
      responses:
        '204': {description: Done.}
        default: {$ref: '#/components/responses/Error'}
  /v1/sandboxes/{id}/checkpoint:
    parameters: [{$ref: '#/components/parameters/Id'}]
    post:
      operationId: checkpoint
      summary: Take a snapshot and stand on it
      requestBody:
        content: {application/json: {schema: {$ref: '#/components/schemas/CheckpointRequest'}}}
      responses:
        '200':
          description: The new snapshot.
          content: {application/json: {schema: {$ref: '#/components/schemas/Checkpoint'}}}
        default: {$ref: '#/components/responses/Error'}
  /v1/sandboxes/{id}/rollback:
    parameters: [{$ref: '#/components/parameters/Id'}]
    post:
      operationId: rollback
      summary: Go to a snapshot, interrupting the calls under way
      requestBody:
        content: {application/json: {schema: {$ref: '#/components/schemas/RollbackRequest'}}}
      responses:
        '200':
          description: Where it went.
          content: {application/json: {schema: {$ref: '#/components/schemas/Rollback'}}}
        default: {$ref: '#/components/responses/Error'}
  /v1/sandboxes/{id}/snapshots/{name}:
    parameters:
      - {$ref: '#/components/parameters/Id'}
      - {name: name, in: path, required: true, schema: {type: string}}
    get:
      operationId: findSnapshot
      summary: Describe the snapshot that a name means to this sandbox
      responses:
        '200':
          description: Its own of that name, or else its nearest ancestor's, or else the only one.
          content: {application/json: {schema: {$ref: '#/components/schemas/Snapshot'}}}
        default: {$ref: '#/components/responses/Error'}
  /v1/sandboxes/{id}/fork:
    parameters: [{$ref: '#/components/parameters/Id'}]
    post:
      operationId: fork
      summary: Make sandboxes that go on from here
      description: Makes all or none. Those for which no place is free are born suspended.
      requestBody:
        content: {application/json: {schema: {$ref: '#/components/schemas/ForkRequest'}}}
      responses:
        '200':
          description: All the children.
          content: {application/json: {schema: {$ref: '#/components/schemas/Fork'}}}
        default: {$ref: '#/components/responses/Error'}
  /v1/sandboxes/{id}/suspend:
    parameters: [{$ref: '#/components/parameters/Id'}]
    post:
      operationId: suspend
      summary: Give the VM back, once the calls under way have ended
      responses:
        '204': {description: Done.}
        default: {$ref: '#/components/responses/Error'}
  /v1/sandboxes/{id}/verify:
    parameters: [{$ref: '#/components/parameters/Id'}]
    post:
      operationId: verify
      summary: Compare all RAM and disk with the last capture or restore
      responses:
        '200':
          description: What was found.
          content: {application/json: {schema: {$ref: '#/components/schemas/Verification'}}}
        default: {$ref: '#/components/responses/Error'}
  /v1/sandboxes/{id}/console:
    parameters: [{$ref: '#/components/parameters/Id'}]
    get:
      operationId: console
      summary: Read the serial console
      responses:
        '200':
          description: Its last 64 KiB, across rollbacks, as raw bytes.
          content: {text/plain: {schema: {type: string}}}
        default: {$ref: '#/components/responses/Error'}
  /v1/sandboxes/{id}/drives/{drive}/export:
    parameters:
      - {$ref: '#/components/parameters/Id'}
      - {name: drive, in: path, required: true, schema: {type: string}}
    post:
      operationId: exportDrive
      summary: Write a drive, with all that the guest has written to it, to a new file
      requestBody:
        content:
          application/json:
            schema: {type: object, additionalProperties: false, required: [path], properties: {path: {type: string}}}
      responses:
        '204': {description: Done.}
        default: {$ref: '#/components/responses/Error'}
  /v1/leases:
    post:
      operationId: lease
      summary: Get this connection's lease, whose sandboxes are deleted when it closes
      responses:
        '200':
          description: The lease.
          content: {application/json: {schema: {type: object, required: [id], properties: {id: {type: string}}}}}
        default: {$ref: '#/components/responses/Error'}
  /v1/audit:
    get:
      operationId: readAudit
      summary: Read the end of the audit log
      parameters:
        - {name: sandbox, in: query, description: 'An id or a name, even of one that is deleted.', schema: {type: string}}
        - {name: limit, in: query, schema: {type: integer, minimum: 0, maximum: 10000, default: 1000}}
      responses:
        '200':
          description: Oldest first.
          content: {application/json: {schema: {$ref: '#/components/schemas/Audit'}}}
        default: {$ref: '#/components/responses/Error'}
  /v1/images:
    get:
      operationId: listImages
      summary: List the images
      responses:
        '200':
          description: By name.
          content: {application/json: {schema: {$ref: '#/components/schemas/Images'}}}
        default: {$ref: '#/components/responses/Error'}
  /v1/snapshots:
    get:
      operationId: listSnapshots
      summary: List the snapshots
      responses:
        '200':
          description: Oldest first.
          content: {application/json: {schema: {$ref: '#/components/schemas/Snapshots'}}}
        default: {$ref: '#/components/responses/Error'}
    post:
      operationId: importSnapshot
      summary: Check staged layers, and add their snapshot to the tree
      requestBody:
        content: {application/json: {schema: {$ref: '#/components/schemas/ImportRequest'}}}
      responses:
        '200':
          description: The snapshot, which is durable.
          content: {application/json: {schema: {$ref: '#/components/schemas/Snapshot'}}}
        default: {$ref: '#/components/responses/Error'}
  /v1/snapshots/{id}:
    parameters: [{$ref: '#/components/parameters/Id'}]
    get:
      operationId: getSnapshot
      summary: Describe a snapshot
      responses:
        '200':
          description: The snapshot.
          content: {application/json: {schema: {$ref: '#/components/schemas/Snapshot'}}}
        default: {$ref: '#/components/responses/Error'}
    delete:
      operationId: deleteSnapshot
      summary: Delete a snapshot, harming neither its children nor the sandboxes on it
      responses:
        '204': {description: Done.}
        default: {$ref: '#/components/responses/Error'}
  /v1/snapshots/{id}/persist:
    parameters: [{$ref: '#/components/parameters/Id'}]
    post:
      operationId: persist
      summary: Write a snapshot and its ancestors to the store
      responses:
        '200':
          description: It would survive power loss.
          content: {application/json: {schema: {$ref: '#/components/schemas/Snapshot'}}}
        default: {$ref: '#/components/responses/Error'}
  /v1/snapshots/{id}/layers:
    parameters: [{$ref: '#/components/parameters/Id'}]
    get:
      operationId: listLayers
      summary: List the layers and base images of a durable snapshot
      responses:
        '200':
          description: What it is made of.
          content: {application/json: {schema: {$ref: '#/components/schemas/Manifest'}}}
        default: {$ref: '#/components/responses/Error'}
  /v1/layers/{layer}:
    parameters:
      - {name: layer, in: path, required: true, schema: {$ref: '#/components/schemas/Hex32'}}
    get:
      operationId: getLayer
      summary: Describe a layer of the store
      responses:
        '200':
          description: The layer.
          content: {application/json: {schema: {$ref: '#/components/schemas/Layer'}}}
        default: {$ref: '#/components/responses/Error'}
  /v1/layers/{layer}/{offset}:
    parameters:
      - {name: layer, in: path, required: true, schema: {$ref: '#/components/schemas/Hex32'}}
      - {name: offset, in: path, required: true, schema: {type: integer, minimum: 0}}
    get:
      operationId: readLayer
      summary: Read up to 8 MiB of a layer's file; at offset 0, after checking all of it
      responses:
        '200': {description: 'Its bytes; none at its end.', content: {application/octet-stream: {}}}
        default: {$ref: '#/components/responses/Error'}
    put:
      operationId: stageLayer
      summary: Add to a layer's staged copy, at its end or anew at 0
      requestBody: {content: {application/octet-stream: {}}}
      responses:
        '204': {description: Done.}
        default: {$ref: '#/components/responses/Error'}
  /v1/bases:
    get:
      operationId: listBases
      summary: List the files under the drives of every sandbox and snapshot
      responses:
        '200':
          description: By path.
          content: {application/json: {schema: {$ref: '#/components/schemas/Bases'}}}
        default: {$ref: '#/components/responses/Error'}
  /v1/bases/{digest}:
    parameters: [{name: digest, in: path, required: true, schema: {type: string}}]
    get:
      operationId: findBase
      summary: Ask whether the monitor has the disk image with this digest
      responses:
        '204': {description: It has.}
        default: {$ref: '#/components/responses/Error'}
  /v1/metrics:
    get:
      operationId: metrics
      summary: Read the metrics
      responses:
        '200':
          description: Prometheus's text format.
          content: {text/plain: {schema: {type: string}}}
        default: {$ref: '#/components/responses/Error'}
  /v1/shutdown:
    post:
      operationId: shutdown
      summary: End the monitor, after writing everything to its store if it has one
      responses:
        '204': {description: Done.}
        default: {$ref: '#/components/responses/Error'}

components:
  parameters:
    Id: {name: id, in: path, required: true, description: An id or a name., schema: {type: string}}
    Process: {name: process, in: path, required: true, schema: {type: integer}}
    Upgrade: {name: Upgrade, in: header, description: Asks for the streaming form., schema: {const: coppice-stream}}
  responses:
    Stream:
      description: >-
        Both sides now send frames: one byte for the kind, a big-endian 32-bit length, and the payload.
        The client sends 0 (stdin; empty for its end), 4 (rows and columns, each 16 bits big-endian)
        and 5 (a signal's number, one byte). The monitor sends 1 (stdout), 2 (stderr), and last 3: an
        Outcome with empty stdout and stderr, or an Error, as JSON. See api.md.
    Error:
      description: Status 400, 404, 409, 429, 500 or 502, by the code.
      content: {application/json: {schema: {$ref: '#/components/schemas/Error'}}}
  schemas:
    Name: {type: [string, 'null'], pattern: '^(?!s[bn]-)[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$'}
    Labels: {type: [object, 'null'], maxProperties: 64, additionalProperties: {type: string}}
    Lease: {type: [string, 'null'], description: 'Delete it when this lease ends.', examples: [ls-0123456789abcdef]}
    Network:
      description: See network.md.
      oneOf: [{enum: [none, open]}, {type: array, maxItems: 1024, items: {type: string}}]
    Audit:
      type: object
      required: [entries]
      properties:
        entries:
          type: array
          items:
            type: object
            required: [time_ms, sandbox, sandbox_name, denied, target]
            properties:
              time_ms: {type: integer, description: 'Since 1970.'}
              sandbox: {type: string}
              sandbox_name: {$ref: '#/components/schemas/Name'}
              denied: {enum: [read, write, http, socket, tool, dns, network]}
              target: {type: string}
              tool: {type: string}
              reason: {type: string, description: 'Of a network''s denial.'}
              skipped: {type: integer, description: 'Denials before it that were too many to log.'}
    Bases:
      type: object
      required: [bases]
      properties:
        bases:
          type: array
          items:
            type: object
            required: [path, used, golden]
            properties:
              path: {type: string}
              used: {type: boolean, description: 'By a sandbox, or a snapshot that is not golden.'}
              golden: {type: array, items: {type: string}, description: 'The golden snapshots over it.'}
    Images:
      type: object
      required: [images]
      properties:
        images:
          type: array
          items:
            type: object
            required: [name, vcpus, memory_mib, disk_mib, source, error]
            properties:
              name: {type: string}
              vcpus: {type: [integer, 'null']}
              memory_mib: {type: [integer, 'null']}
              disk_mib: {type: [integer, 'null']}
              source: {type: [string, 'null'], description: 'Where it came from.'}
              error: {type: [string, 'null'], description: 'Why it cannot be used.'}
    Taps:
      type: [object, 'null']
      description: The TAP for each network interface, by its id. One that has none has its link down.
      additionalProperties: {type: string}
    CreateRequest:
      type: object
      additionalProperties: false
      properties:
        image: {type: [string, 'null'], default: default}
        snapshot: {type: [string, 'null'], description: 'An id or a name. Excludes image, vcpus, memory_mib and disk_mib.'}
        vcpus: {type: [integer, 'null'], minimum: 1, maximum: 32}
        memory_mib: {type: [integer, 'null'], minimum: 2, maximum: 1048576}
        disk_mib: {type: [integer, 'null'], maximum: 16777215, description: 'At least the size of the image''s root disk.'}
        env: {type: [object, 'null'], additionalProperties: {type: [string, 'null']}, description: 'For every call and cell. Forks inherit it.'}
        lease: {$ref: '#/components/schemas/Lease'}
        network: {anyOf: [{$ref: '#/components/schemas/Network'}, {type: 'null'}], default: none}
        vsock_path: {type: [string, 'null'], description: 'A Unix socket for vsock connections, as Firecracker has them.'}
        taps: {$ref: '#/components/schemas/Taps'}
        name: {$ref: '#/components/schemas/Name'}
        labels: {$ref: '#/components/schemas/Labels'}
        ttl_ms: {type: [integer, 'null'], minimum: 0, description: 'Delete it after this long.'}
        suspended: {type: [boolean, 'null'], description: 'No VM until its first call.'}
        suspend_when_busy: {type: [boolean, 'null'], description: 'Suspend when idle even if calls left processes running.'}
        frozen: {type: [boolean, 'null'], description: 'The processes of its snapshot stay frozen, and only new calls run.'}
    ExecRequest:
      type: object
      description: Give one of argv and command.
      additionalProperties: false
      properties:
        argv: {type: [array, 'null'], minItems: 1, items: {type: string}}
        command: {type: [string, 'null'], description: 'For bash -c.'}
        stdin: {type: [string, 'null'], description: 'By default the input is empty.'}
        interactive: {type: [boolean, 'null'], description: 'Its input stays open. Only when streaming, or in the background.'}
        tty:
          type: [object, 'null']
          description: Gives it a terminal, whose output is stdout.
          additionalProperties: false
          properties:
            rows: {type: [integer, 'null'], minimum: 0, maximum: 65535, default: 24}
            cols: {type: [integer, 'null'], minimum: 0, maximum: 65535, default: 80}
        limits:
          type: [object, 'null']
          description: On all its processes together. Passing any but cpus ends the call.
          additionalProperties: false
          properties:
            memory_mib: {type: [integer, 'null'], minimum: 1, maximum: 1048576}
            cpus: {type: [number, 'null'], minimum: 0.01, maximum: 32}
            processes: {type: [integer, 'null'], minimum: 1}
            output_bytes: {type: [integer, 'null'], minimum: 0, description: 'By default 256 MiB, unless it streams or is in the background.'}
        env: {type: [object, 'null'], additionalProperties: {type: [string, 'null']}}
        cwd: {type: [string, 'null'], description: 'By default the image''s, or the user''s home.'}
        user: {type: [string, 'null'], description: 'A name or uid, with or without :group. By default the image''s, or root.'}
        timeout_ms: {type: [integer, 'null'], minimum: 0, description: 'Its wait for a turn counts too. By default there is no limit.'}
        atomic: {type: [boolean, 'null'], description: 'Roll the sandbox back unless the call succeeds.'}
        encoding:
          enum: [utf8, base64, null]
          default: utf8
          description: Of stdin, stdout and stderr. With utf8, invalid output becomes U+FFFD.
    AttachRequest:
      type: object
      additionalProperties: false
      properties:
        stdout_offset: {type: [integer, 'null'], minimum: 0, default: 0, description: 'How many bytes to pass over.'}
        stderr_offset: {type: [integer, 'null'], minimum: 0, default: 0}
        stdin: {type: [string, 'null'], description: 'More input, which does not end it.'}
        timeout_ms: {type: [integer, 'null'], minimum: 0, description: 'When to let go, with timed_out.'}
        encoding: {enum: [utf8, base64, null], default: utf8}
    SignalRequest:
      type: object
      additionalProperties: false
      properties:
        signal: {type: [integer, 'null'], minimum: 1, maximum: 31, default: 15}
    Processes:
      type: object
      required: [processes]
      properties:
        processes:
          type: array
          items:
            type: object
            required: [id, command, running, exit_code, attached]
            properties:
              id: {type: integer, description: 'The same after a rollback and in a fork. It is not a pid.'}
              command: {type: string, description: 'Its first 256 characters.'}
              running: {type: boolean, description: 'Any of its processes is alive.'}
              exit_code: {type: [integer, 'null'], description: 'Of its first process.'}
              attached: {type: boolean, description: 'A client is getting its output.'}
    ToolOutcome:
      type: object
      required: [tier, exit_code, stdout, stderr, halted, message, timed_out, rolled_back]
      properties:
        tier: {enum: [wasm, process]}
        exit_code: {type: integer}
        stdout: {type: string}
        stderr: {type: string}
        halted:
          description: What ended it early.
          enum: [null, denied, trap, timeout, fuel, memory, output, processes, disk, guest_failure]
        message: {type: [string, 'null'], description: The same in words.}
        timed_out: {type: boolean}
        rolled_back: {type: boolean, description: 'Its own state is as before, or the whole sandbox if it is atomic.'}
    CodeRequest:
      type: object
      additionalProperties: false
      required: [code]
      properties:
        language: {enum: [python, node, javascript, null], default: python, description: 'The last two are the same.'}
        code: {type: string}
        timeout_ms: {type: [integer, 'null'], minimum: 0, description: 'When to interrupt it.'}
        atomic: {type: [boolean, 'null'], description: 'Roll the sandbox back on an error or a timeout.'}
    CodeOutcome:
      description: Its exit_code is 1 if it raised an error, and the interpreter's own if that died.
      allOf: [{$ref: '#/components/schemas/Outcome'}]
      required: [value, error, figures]
      properties:
        value: {type: [string, 'null'], description: 'Its last expression, as the language shows it.'}
        error:
          type: [object, 'null']
          required: [name, message, traceback]
          properties: {name: {type: string}, message: {type: string}, traceback: {type: string}}
        figures: {type: array, items: {type: string, contentEncoding: base64, contentMediaType: image/png}}
    CheckpointRequest:
      type: object
      additionalProperties: false
      properties:
        aside: {type: [boolean, 'null'], description: 'The sandbox goes on standing where it did, so its default rollback stays.'}
        name: {$ref: '#/components/schemas/Name'}
        labels: {$ref: '#/components/schemas/Labels'}
        ttl_ms: {type: [integer, 'null'], minimum: 0, description: 'Delete it after this long.'}
        lease: {type: [string, 'null'], description: 'It stays at least as long as this lease.'}
    RollbackRequest:
      type: object
      additionalProperties: false
      properties:
        aside: {type: [boolean, 'null'], description: 'The sandbox goes on standing where it did, so its default rollback stays.'}
        snapshot: {type: [string, 'null'], description: 'An id or a name. By default the last checkpoint that it took or went to.'}
    ForkRequest:
      type: object
      description: A name goes only with a count of 1.
      additionalProperties: false
      properties:
        count: {type: [integer, 'null'], minimum: 1, description: 'By default the number of vsock_paths or taps, or 1.'}
        lease: {$ref: '#/components/schemas/Lease'}
        vsock_paths: {type: [array, 'null'], items: {type: [string, 'null']}, description: 'One for each child.'}
        taps: {type: [array, 'null'], items: {$ref: '#/components/schemas/Taps'}, description: 'One for each child.'}
        name: {$ref: '#/components/schemas/Name'}
        labels: {$ref: '#/components/schemas/Labels'}
        ttl_ms: {type: [integer, 'null'], minimum: 0, description: 'Delete it after this long.'}
        suspended: {type: [boolean, 'null'], description: 'No VM until its first call.'}
        suspend_when_busy: {type: [boolean, 'null'], description: 'Suspend when idle even if calls left processes running.'}
    Sandbox:
      type: object
      required: [id, name, state, stop_reason, snapshot, image, vcpus, memory_mib, disk_mib, network, leased, labels, expires_in_ms]
      properties:
        id: {type: string, examples: [sb-0123456789abcdef]}
        name: {$ref: '#/components/schemas/Name'}
        state: {enum: [running, paused, suspended, stopped]}
        stop_reason: {type: [string, 'null']}
        snapshot: {type: [string, 'null'], description: 'The one that it stands on, if that is in the tree.'}
        image: {type: [string, 'null']}
        vcpus: {type: integer}
        memory_mib: {type: integer}
        disk_mib: {type: [integer, 'null'], description: 'Null if the disk is just as its file is.'}
        network: {$ref: '#/components/schemas/Network'}
        leased: {type: boolean}
        labels: {$ref: '#/components/schemas/Labels'}
        expires_in_ms: {type: [integer, 'null']}
    Sandboxes:
      type: object
      required: [sandboxes]
      properties:
        sandboxes: {type: array, items: {$ref: '#/components/schemas/Sandbox'}}
    Snapshot:
      type: object
      required: [id, parent, name, sandbox, pages, blocks, durable, own_bytes, shared_bytes, image, labels, expires_in_ms]
      properties:
        id: {type: string, examples: [sn-0123456789abcdef]}
        parent: {type: [string, 'null'], description: 'Its nearest ancestor that is still there.'}
        name: {$ref: '#/components/schemas/Name'}
        sandbox: {type: [string, 'null'], description: 'The one that took it, among whose names its own is.'}
        pages: {type: integer, description: 'Pages of memory not shared with its parent; 0 for a root.'}
        blocks: {type: integer, description: 'The same, of disk.'}
        durable: {type: boolean, description: 'Whether it would survive power loss.'}
        own_bytes: {type: integer, description: 'The size of those pages and blocks.'}
        shared_bytes: {type: integer, description: 'The size of the rest of its RAM.'}
        image: {type: [string, 'null']}
        labels: {$ref: '#/components/schemas/Labels'}
        expires_in_ms: {type: [integer, 'null']}
    Snapshots:
      type: object
      required: [snapshots]
      properties:
        snapshots: {type: array, items: {$ref: '#/components/schemas/Snapshot'}}
    Hex32: {type: string, pattern: '^[0-9a-f]{32}$'}
    Layer:
      type: object
      required: [id, bytes]
      properties:
        id: {$ref: '#/components/schemas/Hex32'}
        bytes: {type: integer, description: 'It changes if a deleted layer is merged into this one.'}
    Manifest:
      type: object
      required: [id, name, labels, layers, bases]
      properties:
        id: {type: string}
        name: {$ref: '#/components/schemas/Name'}
        labels: {$ref: '#/components/schemas/Labels'}
        layers: {type: array, description: 'The root first.', items: {$ref: '#/components/schemas/Layer'}}
        bases:
          type: array
          items:
            type: object
            properties: {digest: {type: string}, path: {type: [string, 'null']}, bytes: {type: integer}}
    ImportRequest:
      type: object
      additionalProperties: false
      required: [layers]
      properties:
        layers:
          type: array
          description: The root first. Those above the last that the store has must be staged.
          items: {$ref: '#/components/schemas/Hex32'}
        id: {type: [string, 'null'], description: 'The id that it had, to keep it.'}
        name: {$ref: '#/components/schemas/Name'}
        labels: {$ref: '#/components/schemas/Labels'}
        ttl_ms: {type: [integer, 'null'], minimum: 0}
        bases:
          type: [object, 'null']
          description: The absolute path of each disk image that came with it, by digest.
          additionalProperties: {type: string}
    Outcome:
      type: object
      required: [exit_code, stdout, stderr, truncated, timed_out, out_of_memory, exceeded, guest_failure, rolled_back, pages]
      properties:
        exit_code: {type: integer, description: 'As a shell has it; 124 after a timeout, 255 if the guest failed.'}
        stdout: {type: string}
        stderr: {type: string}
        truncated: {type: boolean, description: 'Some output was dropped.'}
        timed_out: {type: boolean}
        out_of_memory: {type: boolean}
        exceeded: {enum: [memory, processes, disk, output, null], description: 'What it ran out of.'}
        guest_failure: {type: [string, 'null'], description: 'Why the guest stopped, or that it stopped answering.'}
        rolled_back: {type: boolean}
        pages: {type: integer, description: 'Pages moved by an atomic call''s checkpoint and rollback.'}
        stdout_offset: {type: integer, description: 'Only of an attachment: where the next is to go on.'}
        stderr_offset: {type: integer}
    Checkpoint:
      type: object
      required: [id, parent, pages, blocks]
      properties:
        id: {type: string}
        parent: {type: [string, 'null']}
        pages: {type: integer, description: 'Pages not shared with the snapshot that the sandbox stood on.'}
        blocks: {type: integer, description: 'The same, of disk.'}
    Rollback:
      type: object
      required: [snapshot, name, pages, blocks]
      properties:
        snapshot: {type: [string, 'null'], description: 'Null if it is not in the tree.'}
        name: {$ref: '#/components/schemas/Name'}
        pages: {type: integer, description: 'Pages of memory that had to change.'}
        blocks: {type: integer, description: 'The same, of disk.'}
    Fork:
      type: object
      required: [snapshot, sandboxes]
      properties:
        snapshot: {type: string}
        sandboxes: {type: array, items: {type: string}}
    Verification:
      type: object
      required: [clean, pages, blocks, dirty_pages, untracked_pages, untracked_blocks]
      properties:
        clean: {type: boolean, description: 'Every difference is tracked as dirty.'}
        pages: {type: integer, description: 'Pages compared.'}
        blocks: {type: integer, description: 'Blocks covered.'}
        dirty_pages: {type: integer}
        untracked_pages: {type: array, maxItems: 1000, items: {type: integer}}
        untracked_blocks: {type: array, maxItems: 1000, items: {$ref: '#/components/schemas/Block'}}
    Block:
      type: object
      required: [drive, block]
      properties:
        drive: {type: string}
        block: {type: integer}
    Error:
      type: object
      required: [fault_message, code]
      properties:
        fault_message: {type: string}
        code:
          enum: [bad_request, not_found, conflict, wrong_state, interrupted_by_rollback, cancelled,
            over_budget, internal, guest_failed]
