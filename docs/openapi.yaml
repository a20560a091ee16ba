# Generated from vmm/api by: COPPICE_BLESS=1 cargo test -p coppice-api
components:
  responses:
    Error:
      content:
        application/json:
          schema:
            $ref: '#/components/schemas/Error'
      description: The status follows the code, as api.md lists them.
    Stream:
      description: 'Both sides now send frames: one byte for the kind, a big-endian 32-bit length, and the payload. The client sends 0 (stdin; empty for its end), 4 (rows and columns, each 16 bits big-endian) and 5 (a signal''s number, one byte). The monitor sends 1 (stdout), 2 (stderr), 6 (a Display as JSON) and last 3: the reply with empty stdout and stderr, or an Error, as JSON. See api.md.'
  schemas:
    AdoptRequest:
      additionalProperties: false
      description: Whose state to take on.
      properties:
        fork:
          description: The id or name of another sandbox, which stays as it is.
          type: string
      required:
      - fork
      type: object
    AttachRequest:
      additionalProperties: false
      description: How to read a process's log.
      properties:
        encoding:
          anyOf:
          - $ref: '#/components/schemas/Encoding'
          - type: 'null'
          description: Of stdin, stdout and stderr. By default utf8.
        stderr_offset:
          description: The same, for stderr.
          format: uint64
          minimum: 0
          type:
          - integer
          - 'null'
        stdin:
          description: More input, which does not end it.
          type:
          - string
          - 'null'
        stdout_offset:
          description: How many bytes of stdout to pass over. By default none.
          format: uint64
          minimum: 0
          type:
          - integer
          - 'null'
        timeout_ms:
          description: When to let go, with timed_out.
          format: uint64
          minimum: 0
          type:
          - integer
          - 'null'
      type: object
    Audit:
      description: The end of the audit log.
      properties:
        entries:
          description: Oldest first.
          items:
            $ref: '#/components/schemas/AuditEntry'
          type: array
      required:
      - entries
      type: object
    AuditEntry:
      description: A line of the audit log.
      properties:
        denied:
          description: The kind of thing that it was denied.
          enum:
          - read
          - write
          - http
          - socket
          - tool
          - dns
          - network
          type:
          - string
          - 'null'
        reason:
          description: Of a network's denial.
          type:
          - string
          - 'null'
        sandbox:
          $ref: '#/components/schemas/SandboxId'
          description: The sandbox's id.
        sandbox_name:
          description: Its name.
          type:
          - string
          - 'null'
        secret:
          description: The secret that it used, if this is no denial.
          type:
          - string
          - 'null'
        skipped:
          description: Denials before it that were too many to log.
          format: uint64
          minimum: 0
          type:
          - integer
          - 'null'
        target:
          description: The path, address or name that it wanted.
          type: string
        time_ms:
          description: Since 1970.
          format: uint64
          minimum: 0
          type: integer
        tool:
          description: The tool that tried.
          type:
          - string
          - 'null'
      required:
      - time_ms
      - sandbox
      - sandbox_name
      - target
      type: object
    BackupRequest:
      additionalProperties: false
      description: Where a backup goes.
      properties:
        path:
          description: A folder that does not exist yet, in one that does.
          type: string
      required:
      - path
      type: object
    BaseImage:
      description: A disk image that a snapshot needs.
      properties:
        bytes:
          description: Its size.
          format: uint64
          minimum: 0
          type: integer
        digest:
          description: Its digest.
          type: string
        path:
          description: Where it is on this host, if any file there has that digest.
          type:
          - string
          - 'null'
      required:
      - digest
      - path
      - bytes
      type: object
    BaseUse:
      description: A file under a drive.
      properties:
        golden:
          description: The golden snapshots over it, which can be made again.
          items:
            $ref: '#/components/schemas/SnapshotId'
          type: array
        path:
          description: Where it is, or was.
          type: string
        used:
          description: Whether a sandbox needs it, or a snapshot that is not golden.
          type: boolean
      required:
      - path
      - used
      - golden
      type: object
    Bases:
      description: The files under every drive.
      properties:
        bases:
          description: By path.
          items:
            $ref: '#/components/schemas/BaseUse'
          type: array
      required:
      - bases
      type: object
    Block:
      description: A block of a drive.
      properties:
        block:
          description: The number of the 4 KiB block.
          format: uint32
          minimum: 0
          type: integer
        drive:
          description: The drive's id.
          type: string
      required:
      - drive
      - block
      type: object
    Bundle:
      description: What has been put in a bundle.
      properties:
        bases:
          description: The disk images under their drives, which it does not contain.
          items:
            $ref: '#/components/schemas/BaseImage'
          type: array
        lasting:
          description: Those of its snapshots that stay until they are deleted.
          items:
            $ref: '#/components/schemas/SnapshotId'
          type: array
        layers:
          description: Its layers.
          items:
            $ref: '#/components/schemas/LayerId'
          type: array
      required:
      - layers
      - bases
      - lasting
      type: object
    BundleRequest:
      additionalProperties: false
      description: What to put in a bundle.
      properties:
        folder:
          description: An empty folder on the store's file system.
          type: string
        subject:
          $ref: '#/components/schemas/Subject'
          description: It comes with the snapshots that it holds, has named or descends from.
        suspend:
          description: Suspend a sandbox that runs. Otherwise that is refused.
          type:
          - boolean
          - 'null'
      required:
      - subject
      - folder
      type: object
    CallLimits:
      additionalProperties: false
      description: Limits on all of a call's processes together. Passing any but cpus ends the call.
      properties:
        cpus:
          description: CPU time for each second, such as 0.5.
          format: double
          maximum: 32
          minimum: 0.01
          type:
          - number
          - 'null'
        memory_mib:
          description: By default, what the other calls leave.
          format: uint64
          maximum: 1048576
          minimum: 1
          type:
          - integer
          - 'null'
        output_bytes:
          description: Of both streams together. By default 256 MiB, unless it streams or is in the background.
          format: uint64
          minimum: 0
          type:
          - integer
          - 'null'
        processes:
          description: Processes and threads. By default, one for each MiB of the guest's free memory.
          format: uint32
          minimum: 1
          type:
          - integer
          - 'null'
      type: object
    CellError:
      description: Why a cell failed.
      properties:
        message:
          description: Its message.
          type: string
        name:
          description: The exception's type.
          type: string
        traceback:
          description: As the language prints it.
          type: string
      required:
      - name
      - message
      - traceback
      type: object
    Change:
      description: A path that differs.
      properties:
        change:
          $ref: '#/components/schemas/ChangeKind'
          description: How.
        path:
          description: From the guest's root.
          type: string
        path_base64:
          description: The same in base64, if it is not UTF-8.
          type:
          - string
          - 'null'
      required:
      - change
      - path
      type: object
    ChangeKind:
      description: What has become of a path.
      oneOf:
      - const: added
        description: Only the newer state has it.
        type: string
      - const: deleted
        description: Only the older has.
        type: string
      - const: modified
        description: Its contents, kind, mode or owner differ.
        type: string
    Checkpoint:
      description: A new snapshot, and how much it differs from the one that the sandbox stood on.
      properties:
        blocks:
          description: 4 KiB blocks of disk.
          format: uint
          minimum: 0
          type: integer
        id:
          $ref: '#/components/schemas/SnapshotId'
          description: Its id.
        pages:
          description: 4 KiB pages of memory.
          format: uint
          minimum: 0
          type: integer
        parent:
          anyOf:
          - $ref: '#/components/schemas/SnapshotId'
          - type: 'null'
          description: Its parent in the tree.
      required:
      - id
      - parent
      - pages
      - blocks
      type: object
    CheckpointRequest:
      additionalProperties: false
      description: A new snapshot of a sandbox.
      properties:
        aside:
          description: The target of the sandbox's default rollback stays what it was.
          type:
          - boolean
          - 'null'
        labels:
          additionalProperties:
            type: string
          description: Up to 64, of 4 KiB in all.
          type:
          - object
          - 'null'
        lease:
          anyOf:
          - $ref: '#/components/schemas/LeaseId'
          - type: 'null'
          description: It stays at least as long as this lease.
        name:
          description: A snapshot with a name stays until it is deleted and, with a store, is durable at once.
          pattern: ^(?!s[bn]-)[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$
          type:
          - string
          - 'null'
        ttl_ms:
          description: Delete it after this long.
          format: uint64
          minimum: 0
          type:
          - integer
          - 'null'
      type: object
    CodeOutcome:
      description: How a cell ended. Its exit_code is 1 if it raised an error, and the interpreter's own if that died.
      properties:
        displays:
          description: All that it displayed, in order, and its value too if that is more than text.
          items:
            $ref: '#/components/schemas/Display'
          type: array
        error:
          anyOf:
          - $ref: '#/components/schemas/CellError'
          - type: 'null'
          description: What it raised, or `InterpreterDied`.
        exceeded:
          description: What it ran out of.
          enum:
          - memory
          - processes
          - disk
          - output
          - null
          type:
          - string
          - 'null'
        exit_code:
          description: As a shell has it; 124 after a timeout, and 255 if the guest failed.
          format: int32
          type: integer
        figures:
          description: Its matplotlib figures and the other images that it displayed, as PNG in base64.
          items:
            type: string
          type: array
        guest_failure:
          description: Why the guest stopped, or that it stopped answering.
          type:
          - string
          - 'null'
        ok:
          default: false
          description: 'It succeeded: its exit code is 0 or one of ok_exit_codes, and it ran into no limit.'
          type: boolean
        out_of_memory:
          description: One of its processes was killed for lack of memory.
          type: boolean
        pages:
          description: The pages that an atomic call's checkpoint and rollback moved.
          format: uint
          minimum: 0
          type: integer
        rolled_back:
          description: It was atomic and did not succeed, so it has left no trace.
          type: boolean
        stderr:
          description: Its error output.
          type: string
        stderr_offset:
          description: The same, for stderr.
          format: uint64
          minimum: 0
          type:
          - integer
          - 'null'
        stdout:
          description: Its output.
          type: string
        stdout_offset:
          description: 'Only of an attachment: where the next one is to go on.'
          format: uint64
          minimum: 0
          type:
          - integer
          - 'null'
        stopped:
          default: false
          description: It ended on a signal that a client had sent.
          type: boolean
        timed_out:
          description: Its time limit ended it.
          type: boolean
        truncated:
          description: Some output was dropped.
          type: boolean
        value:
          description: Its last expression, as the language shows it.
          type:
          - string
          - 'null'
      required:
      - ok
      - exit_code
      - stdout
      - stderr
      - truncated
      - timed_out
      - stopped
      - out_of_memory
      - exceeded
      - guest_failure
      - rolled_back
      - pages
      - value
      - error
      - figures
      - displays
      type: object
    CodeRequest:
      additionalProperties: false
      description: A cell to run.
      properties:
        atomic:
          description: Roll the sandbox back on an error or a timeout.
          type:
          - boolean
          - 'null'
        code:
          description: Its source.
          type: string
        count_pages:
          description: By default true. With false, `pages` is 0, and the reply need not wait for the rollback.
          type:
          - boolean
          - 'null'
        language:
          description: By default python. The last two are the same.
          enum:
          - python
          - node
          - javascript
          - null
          type:
          - string
          - 'null'
        timeout_ms:
          description: When to interrupt it.
          format: uint64
          minimum: 0
          type:
          - integer
          - 'null'
      required:
      - code
      type: object
    CreateRequest:
      additionalProperties: false
      description: A new sandbox.
      properties:
        cwd:
          description: 'Where its calls and cells start: an absolute path, which is created. Forks inherit it.'
          type:
          - string
          - 'null'
        disk_mib:
          description: At least the size of the image's root disk.
          format: uint64
          maximum: 16777215
          minimum: 0
          type:
          - integer
          - 'null'
        env:
          additionalProperties:
            type:
            - string
            - 'null'
          description: For every call and cell. Forks inherit it.
          type:
          - object
          - 'null'
        ephemeral:
          description: Never write it or its forks to the store, so that they end with the monitor.
          type:
          - boolean
          - 'null'
        frozen:
          description: The processes of its snapshot stay frozen, and only new calls run.
          type:
          - boolean
          - 'null'
        image:
          description: A name, or the reference that it was pulled by, such as python:3.13-slim. By default `default`.
          type:
          - string
          - 'null'
        labels:
          additionalProperties:
            type: string
          description: Up to 64, of 4 KiB in all.
          type:
          - object
          - 'null'
        lease:
          anyOf:
          - $ref: '#/components/schemas/LeaseId'
          - type: 'null'
          description: Delete it when this lease ends.
        memory_mib:
          description: By default the image's.
          format: uint64
          maximum: 1048576
          minimum: 2
          type:
          - integer
          - 'null'
        mounts:
          description: Folders of the monitor's host.
          items:
            $ref: '#/components/schemas/FolderMount'
          type:
          - array
          - 'null'
        name:
          description: Usable wherever its id is.
          pattern: ^(?!s[bn]-)[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$
          type:
          - string
          - 'null'
        network:
          anyOf:
          - $ref: '#/components/schemas/Network'
          - type: 'null'
          description: By default `none`.
        on_expiry:
          anyOf:
          - $ref: '#/components/schemas/OnExpiry'
          - type: 'null'
          description: By default `delete`.
        secrets:
          description: The names of the secrets that it and its forks may use.
          items:
            type: string
          type:
          - array
          - 'null'
        snapshot:
          description: An id or a name. It excludes image, vcpus, memory_mib and disk_mib.
          type:
          - string
          - 'null'
        suspend_when_busy:
          description: Suspend it when idle, even if calls left processes running.
          type:
          - boolean
          - 'null'
        suspended:
          description: It gets no VM until its first call.
          type:
          - boolean
          - 'null'
        taps:
          additionalProperties:
            type: string
          description: The TAP for each network interface, by its id. One that has none has its link down.
          type:
          - object
          - 'null'
        ttl_ms:
          description: It expires after this long.
          format: uint64
          minimum: 0
          type:
          - integer
          - 'null'
        vcpus:
          description: By default the image's.
          format: uint32
          maximum: 32
          minimum: 1
          type:
          - integer
          - 'null'
        volumes:
          description: With `mounts`, up to 8. A fork has private copies.
          items:
            $ref: '#/components/schemas/VolumeMount'
          type:
          - array
          - 'null'
        vsock_path:
          description: A Unix socket for vsock connections, as Firecracker has them.
          type:
          - string
          - 'null'
      type: object
    Diff:
      description: What differs between two states.
      properties:
        changes:
          description: By path.
          items:
            $ref: '#/components/schemas/Change'
          type: array
      required:
      - changes
      type: object
    DiffRequest:
      additionalProperties: false
      description: Two states to compare. Each is a snapshot, or else a sandbox as it is now, by id or name.
      properties:
        exclude:
          description: What to leave out, each as a line of a .gitignore in that folder.
          items:
            type: string
          type:
          - array
          - 'null'
        from:
          description: The older. If the newer is a sandbox, by default where its rollback would go.
          type:
          - string
          - 'null'
        gitignore:
          description: Leave out what its .gitignore files say. By default only a patch does, and it never has a .git.
          type:
          - boolean
          - 'null'
        path:
          description: 'The folder to compare: absolute, or relative to where a call starts. By default /.'
          type:
          - string
          - 'null'
        to:
          description: The newer.
          type: string
      required:
      - to
      type: object
    Display:
      description: Something that a cell has displayed, in each form that it has.
      properties:
        html:
          description: As HTML. It is the guest's, so show it only where it can do no harm.
          type:
          - string
          - 'null'
        jpeg:
          description: As JPEG, in base64.
          type:
          - string
          - 'null'
        json:
          description: As the text of a JSON value.
          type:
          - string
          - 'null'
        latex:
          description: As LaTeX.
          type:
          - string
          - 'null'
        main:
          description: It is the cell's value.
          type: boolean
        markdown:
          description: As Markdown.
          type:
          - string
          - 'null'
        pdf:
          description: As PDF, in base64.
          type:
          - string
          - 'null'
        png:
          description: As PNG, in base64.
          type:
          - string
          - 'null'
        svg:
          description: As SVG.
          type:
          - string
          - 'null'
        text:
          description: As plain text.
          type:
          - string
          - 'null'
      required:
      - main
      - text
      - html
      - markdown
      - latex
      - svg
      - png
      - jpeg
      - pdf
      - json
      type: object
    Encoding:
      description: How bytes are put in JSON.
      oneOf:
      - const: utf8
        description: As text. Invalid output becomes U+FFFD.
        type: string
      - const: base64
        description: In standard base64.
        type: string
    Error:
      description: The body of a refusal.
      properties:
        code:
          $ref: '#/components/schemas/ErrorKind'
          description: What can be done about it.
        fault_message:
          description: The cause, in words.
          type: string
      required:
      - fault_message
      - code
      type: object
    ErrorKind:
      description: What a caller can do about an error.
      oneOf:
      - const: bad_request
        description: The request, or a file that it names, is wrong.
        type: string
      - const: unauthorized
        description: 'From a gateway: the key is missing, wrong or revoked.'
        type: string
      - const: forbidden
        description: 'From a gateway: no key allows that, or this tenant''s does not.'
        type: string
      - const: unavailable
        description: 'From a gateway: the tenant''s monitor is not there, or has ended under the request.'
        type: string
      - const: not_found
        description: There is no such sandbox, snapshot or image.
        type: string
      - const: conflict
        description: The name is taken.
        type: string
      - const: wrong_state
        description: The sandbox cannot do that as it is now.
        type: string
      - const: interrupted_by_rollback
        description: The sandbox was rolled back under the call, whose effects are gone.
        type: string
      - const: state_lost
        description: A crash has taken the sandbox back to an earlier state. It says so once, and then goes on.
        type: string
      - const: cancelled
        description: The caller gave up. An atomic call has been rolled back.
        type: string
      - const: over_budget
        description: One of the tenant's limits is reached.
        type: string
      - const: guest_failed
        description: The guest did not start, or did not keep to the protocol.
        type: string
      - const: internal
        description: The host lacks something, or refused it.
        type: string
    ExecRequest:
      additionalProperties: false
      description: A program to run. Give one of argv and command.
      properties:
        argv:
          description: A program, found through PATH, and its arguments.
          items:
            type: string
          minItems: 1
          type:
          - array
          - 'null'
        atomic:
          description: Roll the sandbox back unless the call succeeds.
          type:
          - boolean
          - 'null'
        command:
          description: For bash -c.
          type:
          - string
          - 'null'
        count_pages:
          description: By default true. With false, `pages` is 0, and the reply need not wait for the rollback.
          type:
          - boolean
          - 'null'
        cwd:
          description: By default the sandbox's, the image's, or the user's home.
          type:
          - string
          - 'null'
        encoding:
          anyOf:
          - $ref: '#/components/schemas/Encoding'
          - type: 'null'
          description: Of stdin, stdout and stderr. By default utf8.
        env:
          additionalProperties:
            type:
            - string
            - 'null'
          description: Set over the image's environment, and the sandbox's.
          type:
          - object
          - 'null'
        interactive:
          description: Its input stays open. Only when streaming, or in the background.
          type:
          - boolean
          - 'null'
        limits:
          anyOf:
          - $ref: '#/components/schemas/CallLimits'
          - type: 'null'
          description: What it may use.
        name:
          description: 'Only in the background: usable wherever the process''s id is. A running process keeps its name.'
          pattern: ^(?!s[bn]-)[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$
          type:
          - string
          - 'null'
        ok_exit_codes:
          description: The exit codes besides 0 that are a success, such as 1 for grep. Not in the background.
          items:
            format: uint8
            maximum: 255
            minimum: 0
            type: integer
          maxItems: 255
          type:
          - array
          - 'null'
        stdin:
          description: By default the input is empty.
          type:
          - string
          - 'null'
        timeout_ms:
          description: Its wait to start counts too. By default there is no limit.
          format: uint64
          minimum: 0
          type:
          - integer
          - 'null'
        tty:
          anyOf:
          - $ref: '#/components/schemas/Tty'
          - type: 'null'
          description: Gives it a terminal, whose output is stdout.
        user:
          description: A name or uid, with or without :group. By default the image's, or root.
          type:
          - string
          - 'null'
      type: object
    ExportRequest:
      additionalProperties: false
      description: Where to write a drive.
      properties:
        path:
          description: A new file of the monitor's host.
          type: string
      required:
      - path
      type: object
    FileInfo:
      description: A description of a file, a folder or a link.
      properties:
        gid:
          description: Its group.
          format: uint32
          minimum: 0
          type: integer
        kind:
          $ref: '#/components/schemas/FileKind'
          description: What it is.
        mode:
          description: Its permissions, such as 420 for the octal 644.
          format: uint32
          minimum: 0
          type: integer
        modified_ms:
          description: When it was last written, in milliseconds since 1970.
          format: int64
          type: integer
        name:
          description: The last part of its path.
          type: string
        name_base64:
          description: The same in base64, if it is not UTF-8.
          type:
          - string
          - 'null'
        size:
          description: In bytes.
          format: uint64
          minimum: 0
          type: integer
        target:
          description: Where a link leads.
          type:
          - string
          - 'null'
        uid:
          description: Its owner.
          format: uint32
          minimum: 0
          type: integer
      required:
      - name
      - kind
      - size
      - mode
      - uid
      - gid
      - modified_ms
      - target
      type: object
    FileKind:
      description: What is at a path.
      oneOf:
      - const: file
        description: A regular file.
        type: string
      - const: folder
        description: A folder.
        type: string
      - const: link
        description: A symbolic link.
        type: string
      - const: other
        description: A socket, a pipe or a device.
        type: string
    Files:
      description: What a folder holds.
      properties:
        files:
          description: By name.
          items:
            $ref: '#/components/schemas/FileInfo'
          type: array
      required:
      - files
      type: object
    FolderMount:
      additionalProperties: false
      description: A folder of the monitor's host in a sandbox, read-only and as it is at the start.
      properties:
        folder:
          description: Its absolute path on the host.
          type: string
        path:
          description: 'Where the guest has it: an absolute path, which is created.'
          type: string
      required:
      - folder
      - path
      type: object
    Fork:
      description: The children of a fork.
      properties:
        sandboxes:
          description: Their ids.
          items:
            $ref: '#/components/schemas/SandboxId'
          type: array
        snapshot:
          $ref: '#/components/schemas/SnapshotId'
          description: The snapshot that they stand on.
      required:
      - snapshot
      - sandboxes
      type: object
    ForkRequest:
      additionalProperties: false
      description: The children to make.
      properties:
        count:
          description: By default the number of vsock_paths or taps, or 1.
          format: uint
          minimum: 1
          type:
          - integer
          - 'null'
        ephemeral:
          description: Never write them to the store. The forks of an ephemeral sandbox are so anyway.
          type:
          - boolean
          - 'null'
        labels:
          additionalProperties:
            type: string
          description: Up to 64, of 4 KiB in all.
          type:
          - object
          - 'null'
        lease:
          anyOf:
          - $ref: '#/components/schemas/LeaseId'
          - type: 'null'
          description: Delete them when this lease ends.
        name:
          description: Only with a count of 1.
          pattern: ^(?!s[bn]-)[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$
          type:
          - string
          - 'null'
        on_expiry:
          anyOf:
          - $ref: '#/components/schemas/OnExpiry'
          - type: 'null'
          description: By default `delete`.
        suspend_when_busy:
          description: Suspend them when idle, even if calls left processes running.
          type:
          - boolean
          - 'null'
        suspended:
          description: They get no VM until their first call.
          type:
          - boolean
          - 'null'
        taps:
          description: One for each child.
          items:
            additionalProperties:
              type: string
            type:
            - object
            - 'null'
          type:
          - array
          - 'null'
        ttl_ms:
          description: They expire after this long.
          format: uint64
          minimum: 0
          type:
          - integer
          - 'null'
        vsock_paths:
          description: One for each child.
          items:
            type:
            - string
            - 'null'
          type:
          - array
          - 'null'
      type: object
    Halt:
      description: What ended a tool's call early.
      oneOf:
      - const: denied
        description: It reached for something that is not granted.
        type: string
      - const: trap
        description: Its Wasm trapped.
        type: string
      - const: timeout
        description: Its limit on time.
        type: string
      - const: fuel
        description: Its limit on fuel.
        type: string
      - const: memory
        description: Its limit on memory, or all that there is.
        type: string
      - const: output
        description: Its limit on output.
        type: string
      - const: processes
        description: Its limit on processes.
        type: string
      - const: disk
        description: The disk is full.
        type: string
      - const: guest_failure
        description: The guest stopped, or stopped answering.
        type: string
    Image:
      description: A description of an image.
      properties:
        command:
          default: []
          description: Its ENTRYPOINT and then its CMD, which `coppice run` runs by default.
          items:
            type: string
          type: array
        disk_mib:
          description: How large its root disk is by default.
          format: uint64
          minimum: 0
          type:
          - integer
          - 'null'
        error:
          description: Why it cannot be used.
          type:
          - string
          - 'null'
        memory_mib:
          description: How much memory it has by default.
          format: uint64
          minimum: 0
          type:
          - integer
          - 'null'
        name:
          description: Its name.
          type: string
        source:
          description: Where it came from.
          type:
          - string
          - 'null'
        vcpus:
          description: How many vCPUs it has by default.
          format: uint32
          minimum: 0
          type:
          - integer
          - 'null'
      required:
      - name
      - vcpus
      - memory_mib
      - disk_mib
      - source
      - command
      - error
      type: object
    Images:
      description: Every image.
      properties:
        images:
          description: By name.
          items:
            $ref: '#/components/schemas/Image'
          type: array
      required:
      - images
      type: object
    ImportRequest:
      additionalProperties: false
      description: A snapshot to add to the store.
      properties:
        bases:
          additionalProperties:
            type: string
          description: The absolute path of each disk image that came with it, by digest.
          type:
          - object
          - 'null'
        id:
          anyOf:
          - $ref: '#/components/schemas/SnapshotId'
          - type: 'null'
          description: The id that it had, to keep it.
        labels:
          additionalProperties:
            type: string
          description: Up to 64, of 4 KiB in all.
          type:
          - object
          - 'null'
        layers:
          description: The root first. Those above the last that the store has must be staged.
          items:
            $ref: '#/components/schemas/LayerId'
          type: array
        name:
          description: Usable wherever its id is.
          pattern: ^(?!s[bn]-)[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$
          type:
          - string
          - 'null'
        ttl_ms:
          description: Delete it after this long.
          format: uint64
          minimum: 0
          type:
          - integer
          - 'null'
      required:
      - layers
      type: object
    Inventory:
      description: All that a monitor has, in brief.
      properties:
        active:
          description: Sandboxes that have a VM, or are ephemeral.
          items:
            $ref: '#/components/schemas/SandboxId'
          type: array
        lasting:
          description: Snapshots that stay until they are deleted.
          items:
            $ref: '#/components/schemas/SnapshotId'
          type: array
        leased:
          description: Those that stay for a lease.
          items:
            $ref: '#/components/schemas/SnapshotId'
          type: array
        leases:
          description: The leases that anything is under.
          items:
            $ref: '#/components/schemas/LeaseId'
          type: array
        origins:
          description: The origins of the store's stubs.
          items:
            type: string
          type: array
        resting:
          description: The other sandboxes.
          items:
            $ref: '#/components/schemas/SandboxId'
          type: array
      required:
      - active
      - resting
      - lasting
      - leased
      - leases
      - origins
      type: object
    Layer:
      description: A layer in a store.
      properties:
        bytes:
          description: The size of its file, which changes if a deleted layer is merged into it.
          format: uint64
          minimum: 0
          type: integer
        id:
          $ref: '#/components/schemas/LayerId'
          description: Its id.
      required:
      - id
      - bytes
      type: object
    LayerId:
      description: Names what a snapshot holds, in any store, whichever layers that is put together from.
      pattern: ^[0-9a-f]{32}$
      type: string
    Lease:
      description: A connection's lease.
      properties:
        id:
          $ref: '#/components/schemas/LeaseId'
          description: Its id.
      required:
      - id
      type: object
    LeaseId:
      description: The id of a lease on sandboxes.
      pattern: ^ls-[0-9a-f]{16}$
      type: string
    LeaseRequest:
      additionalProperties: false
      description: Which lease a connection is to hold.
      properties:
        id:
          anyOf:
          - $ref: '#/components/schemas/LeaseId'
          - type: 'null'
          description: One that was held before the monitor was restarted. By default a new one.
        linger_ms:
          description: How long it waits to be taken up again, once the connection has closed. By default not at all.
          format: uint64
          minimum: 0
          type:
          - integer
          - 'null'
      type: object
    Logs:
      description: What a process has written so far.
      properties:
        process:
          anyOf:
          - $ref: '#/components/schemas/Process'
          - type: 'null'
          description: The process, unless a rollback has taken the sandbox to a state without it.
        stderr:
          description: The last 4 MiB of its error output.
          type: string
        stderr_offset:
          description: The same, for stderr.
          format: uint64
          minimum: 0
          type: integer
        stdout:
          description: The last 4 MiB of its output.
          type: string
        stdout_offset:
          description: Where an attachment is to go on.
          format: uint64
          minimum: 0
          type: integer
        truncated:
          description: There was more before that.
          type: boolean
        undone_stderr:
          description: The same, for stderr.
          type: string
        undone_stdout:
          description: The end of the output that rollbacks have undone. It is no part of the sandbox's state.
          type: string
      required:
      - process
      - stdout
      - stderr
      - truncated
      - stdout_offset
      - stderr_offset
      - undone_stdout
      - undone_stderr
      type: object
    Manifest:
      description: What a durable snapshot is made of.
      properties:
        bases:
          description: The disk images under its drives, which no layer contains.
          items:
            $ref: '#/components/schemas/BaseImage'
          type: array
        id:
          $ref: '#/components/schemas/SnapshotId'
          description: Its id.
        labels:
          additionalProperties:
            type: string
          description: Its labels.
          type: object
        layers:
          description: Its layers, the root first.
          items:
            $ref: '#/components/schemas/Layer'
          type: array
        name:
          description: Its name.
          type:
          - string
          - 'null'
      required:
      - id
      - name
      - labels
      - layers
      - bases
      type: object
    Moved:
      description: How much an operation moved, or how much two snapshots differ.
      properties:
        blocks:
          description: 4 KiB blocks of disk.
          format: uint
          minimum: 0
          type: integer
        pages:
          description: 4 KiB pages of memory.
          format: uint
          minimum: 0
          type: integer
      required:
      - pages
      - blocks
      type: object
    Network:
      anyOf:
      - description: Nowhere, or all of the internet.
        enum:
        - none
        - open
        type: string
      - description: Only where these rules allow.
        items:
          type: string
        maxItems: 1024
        type: array
      description: Where a sandbox may connect. See network.md.
    NetworkRequest:
      additionalProperties: false
      description: A change to where a sandbox may connect.
      properties:
        add:
          description: Keep what it may reach already.
          type:
          - boolean
          - 'null'
        network:
          $ref: '#/components/schemas/Network'
          description: The new rules.
      required:
      - network
      type: object
    OnExpiry:
      description: What becomes of a sandbox when its time to live has passed.
      oneOf:
      - const: delete
        description: It is deleted, with its calls.
        type: string
      - const: suspend
        description: It is suspended once its calls have ended, and then has no time to live.
        type: string
    Outcome:
      description: How a call ended, well or not.
      properties:
        exceeded:
          description: What it ran out of.
          enum:
          - memory
          - processes
          - disk
          - output
          - null
          type:
          - string
          - 'null'
        exit_code:
          description: As a shell has it; 124 after a timeout, and 255 if the guest failed.
          format: int32
          type: integer
        guest_failure:
          description: Why the guest stopped, or that it stopped answering.
          type:
          - string
          - 'null'
        ok:
          default: false
          description: 'It succeeded: its exit code is 0 or one of ok_exit_codes, and it ran into no limit.'
          type: boolean
        out_of_memory:
          description: One of its processes was killed for lack of memory.
          type: boolean
        pages:
          description: The pages that an atomic call's checkpoint and rollback moved.
          format: uint
          minimum: 0
          type: integer
        rolled_back:
          description: It was atomic and did not succeed, so it has left no trace.
          type: boolean
        stderr:
          description: Its error output.
          type: string
        stderr_offset:
          description: The same, for stderr.
          format: uint64
          minimum: 0
          type:
          - integer
          - 'null'
        stdout:
          description: Its output.
          type: string
        stdout_offset:
          description: 'Only of an attachment: where the next one is to go on.'
          format: uint64
          minimum: 0
          type:
          - integer
          - 'null'
        stopped:
          default: false
          description: It ended on a signal that a client had sent.
          type: boolean
        timed_out:
          description: Its time limit ended it.
          type: boolean
        truncated:
          description: Some output was dropped.
          type: boolean
      required:
      - ok
      - exit_code
      - stdout
      - stderr
      - truncated
      - timed_out
      - stopped
      - out_of_memory
      - exceeded
      - guest_failure
      - rolled_back
      - pages
      type: object
    Process:
      description: A call that is running, has left processes behind, or has ended in the background.
      properties:
        attached:
          description: A client is getting its output.
          type: boolean
        command:
          description: Its first 256 characters.
          type: string
        exit_code:
          description: Of its first process.
          format: int32
          type:
          - integer
          - 'null'
        id:
          description: The same after a rollback and in a fork. It is not a pid.
          format: uint64
          minimum: 0
          type: integer
        name:
          description: What it was started under.
          type:
          - string
          - 'null'
        running:
          description: Any of its processes is alive.
          type: boolean
      required:
      - id
      - name
      - command
      - running
      - exit_code
      - attached
      type: object
    Processes:
      description: A sandbox's processes.
      properties:
        processes:
          description: Oldest first.
          items:
            $ref: '#/components/schemas/Process'
          type: array
      required:
      - processes
      type: object
    Rollback:
      description: Where a rollback went, and how much had to change.
      properties:
        blocks:
          description: 4 KiB blocks of disk.
          format: uint
          minimum: 0
          type: integer
        name:
          description: Its name.
          type:
          - string
          - 'null'
        pages:
          description: 4 KiB pages of memory.
          format: uint
          minimum: 0
          type: integer
        snapshot:
          anyOf:
          - $ref: '#/components/schemas/SnapshotId'
          - type: 'null'
          description: The snapshot that the sandbox stands on, unless that has been deleted from the tree.
      required:
      - snapshot
      - name
      - pages
      - blocks
      type: object
    RollbackRequest:
      additionalProperties: false
      description: Where to roll back to.
      properties:
        aside:
          description: The target of the sandbox's default rollback stays what it was.
          type:
          - boolean
          - 'null'
        snapshot:
          description: An id or a name. By default the last checkpoint that it took or went to.
          type:
          - string
          - 'null'
      type: object
    Sandbox:
      description: A description of a sandbox.
      properties:
        created_us:
          description: In a fleet, when it was made, in microseconds since 1970.
          format: uint64
          minimum: 0
          type:
          - integer
          - 'null'
        cwd:
          description: Where its calls start, if its creator said.
          type:
          - string
          - 'null'
        disk_mib:
          description: How large its root disk is, if its image or its creator said.
          format: uint64
          minimum: 0
          type:
          - integer
          - 'null'
        expires_in_ms:
          description: How long it has left.
          format: uint64
          minimum: 0
          type:
          - integer
          - 'null'
        id:
          $ref: '#/components/schemas/SandboxId'
          description: Its id.
        image:
          description: The image that it descends from.
          type:
          - string
          - 'null'
        labels:
          additionalProperties:
            type: string
          description: Its labels.
          type: object
        leased:
          description: Whether it ends with a lease.
          type: boolean
        memory_mib:
          description: How much memory it has.
          format: uint64
          minimum: 0
          type: integer
        name:
          description: Its name.
          type:
          - string
          - 'null'
        network:
          $ref: '#/components/schemas/Network'
          description: Where it may connect.
        node:
          description: In a fleet, the node that it is on.
          type:
          - string
          - 'null'
        pid:
          description: The process id of its worker, while it has one.
          format: uint32
          minimum: 0
          type:
          - integer
          - 'null'
        secrets:
          default: []
          description: The secrets that it may use.
          items:
            type: string
          type: array
        snapshot:
          anyOf:
          - $ref: '#/components/schemas/SnapshotId'
          - type: 'null'
          description: The snapshot that it stands on, unless there is none yet or that was deleted.
        state:
          $ref: '#/components/schemas/Status'
          description: What it is doing.
        stop_reason:
          description: Why it is stopped.
          type:
          - string
          - 'null'
        vcpus:
          description: How many vCPUs it has.
          format: uint32
          minimum: 0
          type: integer
        volumes:
          default: []
          description: The volumes whose reader it is, and those that it writes unless it has gone to a snapshot that lacks them.
          items:
            $ref: '#/components/schemas/VolumeMount'
          type: array
      required:
      - id
      - name
      - state
      - stop_reason
      - snapshot
      - image
      - vcpus
      - memory_mib
      - disk_mib
      - cwd
      - network
      - volumes
      - secrets
      - leased
      - labels
      - expires_in_ms
      type: object
    SandboxId:
      description: A sandbox's id.
      pattern: ^sb-[0-9a-f]{16}$
      type: string
    Sandboxes:
      description: Every sandbox.
      properties:
        sandboxes:
          description: Oldest first.
          items:
            $ref: '#/components/schemas/Sandbox'
          type: array
      required:
      - sandboxes
      type: object
    Secret:
      description: A secret, without its value.
      properties:
        hosts:
          description: Where it may be sent.
          items:
            type: string
          type: array
        name:
          description: Its name, and that of the variable which holds its placeholder.
          type: string
        placeholder:
          description: What a guest sends in its place.
          type: string
      required:
      - name
      - hosts
      - placeholder
      type: object
    SecretRequest:
      additionalProperties: false
      description: A secret's value, and where it may be sent.
      properties:
        ca:
          description: The certificates, in PEM, that those hosts' must lead to. By default the host's own.
          type:
          - string
          - 'null'
        hosts:
          description: Each is `example.com`, `*.example.com` or `localhost`, with or without `:PORT`.
          items:
            type: string
          maxItems: 32
          minItems: 1
          type: array
        value:
          description: Up to 8 KiB of what an HTTP header can hold.
          type: string
      required:
      - value
      - hosts
      type: object
    Secrets:
      description: Every secret.
      properties:
        secrets:
          description: By name.
          items:
            $ref: '#/components/schemas/Secret'
          type: array
      required:
      - secrets
      type: object
    SignalRequest:
      additionalProperties: false
      description: The signal to send.
      properties:
        signal:
          description: By default 15.
          format: uint8
          maximum: 31
          minimum: 1
          type:
          - integer
          - 'null'
      type: object
    Snapshot:
      description: |-
        A description of a snapshot. Its pages and blocks are those not shared with its parent, and none
        for a root.
      properties:
        blocks:
          description: 4 KiB blocks of disk.
          format: uint
          minimum: 0
          type: integer
        created_us:
          description: In a fleet, when it was taken, in microseconds since 1970.
          format: uint64
          minimum: 0
          type:
          - integer
          - 'null'
        durable:
          description: Whether it would survive power loss.
          type: boolean
        expires_in_ms:
          description: How long it has left.
          format: uint64
          minimum: 0
          type:
          - integer
          - 'null'
        id:
          $ref: '#/components/schemas/SnapshotId'
          description: Its id.
        image:
          description: The image that it descends from.
          type:
          - string
          - 'null'
        labels:
          additionalProperties:
            type: string
          description: Its labels.
          type: object
        name:
          description: Its name.
          type:
          - string
          - 'null'
        own_bytes:
          description: The size of its own pages and blocks.
          format: uint64
          minimum: 0
          type: integer
        pages:
          description: 4 KiB pages of memory.
          format: uint
          minimum: 0
          type: integer
        parent:
          anyOf:
          - $ref: '#/components/schemas/SnapshotId'
          - type: 'null'
          description: Its nearest ancestor that has not been deleted.
        sandbox:
          anyOf:
          - $ref: '#/components/schemas/SandboxId'
          - type: 'null'
          description: The sandbox that took it, among whose names its own is.
        shared_bytes:
          description: The size of the rest of its memory.
          format: uint64
          minimum: 0
          type: integer
      required:
      - id
      - parent
      - name
      - sandbox
      - pages
      - blocks
      - durable
      - own_bytes
      - shared_bytes
      - image
      - labels
      - expires_in_ms
      type: object
    SnapshotId:
      description: A snapshot's id.
      pattern: ^sn-[0-9a-f]{16}$
      type: string
    Snapshots:
      description: Every snapshot.
      properties:
        snapshots:
          description: Oldest first.
          items:
            $ref: '#/components/schemas/Snapshot'
          type: array
      required:
      - snapshots
      type: object
    Started:
      description: A background process that has started.
      properties:
        id:
          description: Its id.
          format: uint64
          minimum: 0
          type: integer
      required:
      - id
      type: object
    Status:
      description: What a sandbox is doing.
      oneOf:
      - const: running
        description: It has a VM, which runs.
        type: string
      - const: paused
        description: It has a VM, which its user has paused.
        type: string
      - const: suspended
        description: It is only a snapshot, until its next call.
        type: string
      - const: stopped
        description: Its guest has ended. It can still be rolled back.
        type: string
    StoreCheck:
      description: What a check of the whole store found.
      properties:
        damage:
          description: Empty if the store is whole.
          items:
            $ref: '#/components/schemas/StoreDamage'
          type: array
        layers:
          description: How many layers were read.
          format: uint
          minimum: 0
          type: integer
        records:
          description: How many records of snapshots and sandboxes were.
          format: uint
          minimum: 0
          type: integer
      required:
      - layers
      - records
      - damage
      type: object
    StoreDamage:
      description: A file of the store that cannot be used.
      properties:
        affects:
          description: The snapshots and sandboxes that need it.
          items:
            type: string
          type: array
        cause:
          description: Which it is, and what is wrong with it.
          type: string
      required:
      - cause
      - affects
      type: object
    StoreUsage:
      description: What a monitor takes of its disks and of memory.
      properties:
        base_bytes:
          description: The size of those that it had to copy. A hard link takes no room.
          format: uint64
          minimum: 0
          type: integer
        bases:
          description: How many disk images the store holds.
          format: uint
          minimum: 0
          type: integer
        data_bytes:
          default: 0
          description: The size of the disks of volumes and mounts, which counts against the layers' budget.
          format: uint64
          minimum: 0
          type: integer
        golden_bytes:
          description: The size of the folder of golden snapshots, which other monitors may share.
          format: uint64
          minimum: 0
          type: integer
        layer_bytes:
          description: Their size.
          format: uint64
          minimum: 0
          type: integer
        layers:
          description: How many layers the store has.
          format: uint
          minimum: 0
          type: integer
        max_layer_bytes:
          description: The budget for that.
          format: uint64
          minimum: 0
          type: integer
        max_memory_bytes:
          description: That budget.
          format: uint64
          minimum: 0
          type: integer
        memory_bytes:
          description: What counts against the memory budget.
          format: uint64
          minimum: 0
          type: integer
        running:
          default: 0
          description: How many sandboxes have a VM.
          format: uint
          minimum: 0
          type: integer
      required:
      - layers
      - layer_bytes
      - max_layer_bytes
      - bases
      - base_bytes
      - data_bytes
      - golden_bytes
      - memory_bytes
      - max_memory_bytes
      - running
      type: object
    Subject:
      anyOf:
      - $ref: '#/components/schemas/SnapshotId'
        description: A snapshot's.
      - $ref: '#/components/schemas/SandboxId'
        description: A sandbox's.
      description: The id of a sandbox or of a snapshot.
    Tier:
      description: Where a tool runs.
      oneOf:
      - const: wasm
        description: In the guest's Wasmtime.
        type: string
      - const: process
        description: As a confined process of the guest.
        type: string
    ToolOutcome:
      description: How a tool ended, well or not.
      properties:
        exit_code:
          description: Its own, unless it was halted.
          format: int32
          type: integer
        halted:
          anyOf:
          - $ref: '#/components/schemas/Halt'
          - type: 'null'
          description: What ended it early.
        message:
          description: The same in words.
          type:
          - string
          - 'null'
        rolled_back:
          description: Its own state is as before, or the whole sandbox if it is atomic.
          type: boolean
        stderr:
          description: Its error output.
          type: string
        stdout:
          description: Its output.
          type: string
        tier:
          $ref: '#/components/schemas/Tier'
          description: The tier that ran it.
        timed_out:
          description: Its limit on time ended it.
          type: boolean
      required:
      - tier
      - exit_code
      - stdout
      - stderr
      - halted
      - message
      - timed_out
      - rolled_back
      type: object
    Tty:
      additionalProperties: false
      description: A terminal's size.
      properties:
        cols:
          description: By default 80.
          format: uint16
          maximum: 65535
          minimum: 0
          type:
          - integer
          - 'null'
        rows:
          description: By default 24.
          format: uint16
          maximum: 65535
          minimum: 0
          type:
          - integer
          - 'null'
      type: object
    UnbundleRequest:
      additionalProperties: false
      description: A bundle to add to the store.
      properties:
        bases:
          additionalProperties:
            type: string
          description: The absolute path of each disk image that the monitor lacks, by digest.
          type:
          - object
          - 'null'
        except:
          description: Snapshots to leave out, since they have been deleted.
          items:
            $ref: '#/components/schemas/SnapshotId'
          type:
          - array
          - 'null'
        folder:
          description: On the store's file system.
          type: string
        stale:
          description: Its sandbox may have gone on since, and so is to report state_lost.
          type:
          - boolean
          - 'null'
      required:
      - folder
      type: object
    UpdateRequest:
      additionalProperties: false
      description: Changes to a sandbox's labels and lifetime. What is left out stays as it is.
      properties:
        keep:
          description: It never expires. This excludes ttl_ms.
          type:
          - boolean
          - 'null'
        labels:
          additionalProperties:
            type:
            - string
            - 'null'
          description: Set over its labels. One that is null is removed.
          type:
          - object
          - 'null'
        on_expiry:
          anyOf:
          - $ref: '#/components/schemas/OnExpiry'
          - type: 'null'
          description: What becomes of it when it expires.
        ttl_ms:
          description: It expires this long from now.
          format: uint64
          minimum: 0
          type:
          - integer
          - 'null'
      type: object
    Verification:
      description: What a comparison of a sandbox with its last snapshot found.
      properties:
        blocks:
          description: The blocks of disk covered.
          format: uint64
          minimum: 0
          type: integer
        clean:
          description: Every difference is tracked as dirty, so a checkpoint or rollback would miss nothing.
          type: boolean
        dirty_pages:
          description: The pages tracked as dirty.
          format: uint
          minimum: 0
          type: integer
        pages:
          description: The pages of memory compared.
          format: uint64
          minimum: 0
          type: integer
        untracked_blocks:
          description: The first 1,000 such blocks.
          items:
            $ref: '#/components/schemas/Block'
          type: array
        untracked_pages:
          description: The first 1,000 pages that differ without being tracked.
          items:
            format: uint32
            minimum: 0
            type: integer
          type: array
      required:
      - clean
      - pages
      - blocks
      - dirty_pages
      - untracked_pages
      - untracked_blocks
      type: object
    Volume:
      description: A named disk that outlives sandboxes.
      properties:
        bytes:
          description: What it takes of the store's disk.
          format: uint64
          minimum: 0
          type: integer
        name:
          description: Its name.
          type: string
        readers:
          description: The sandboxes that were created with it read-only.
          items:
            $ref: '#/components/schemas/SandboxId'
          type: array
        size_mib:
          description: The size that a guest sees.
          format: uint64
          minimum: 0
          type: integer
        writer:
          anyOf:
          - $ref: '#/components/schemas/SandboxId'
          - type: 'null'
          description: The sandbox whose copy becomes its contents, when that is deleted. There is none from then on.
      required:
      - name
      - size_mib
      - bytes
      - writer
      - readers
      type: object
    VolumeMount:
      additionalProperties: false
      description: A volume in a sandbox.
      properties:
        name:
          description: The volume.
          type: string
        path:
          description: 'Where the guest has it: an absolute path, which is created.'
          type: string
        read_only:
          default: false
          description: A volume has one writer, or any number of readers.
          type: boolean
      required:
      - name
      - path
      - read_only
      type: object
    VolumeRequest:
      additionalProperties: false
      description: A new, empty volume.
      properties:
        name:
          description: Its name.
          pattern: ^(?!s[bn]-)[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$
          type: string
        size_mib:
          description: Rounded up to a multiple of 128. By default 8192.
          format: uint64
          maximum: 1048576
          minimum: 1
          type:
          - integer
          - 'null'
      required:
      - name
      type: object
    Volumes:
      description: Every volume.
      properties:
        volumes:
          description: By name.
          items:
            $ref: '#/components/schemas/Volume'
          type: array
      required:
      - volumes
      type: object
    WaitRequest:
      additionalProperties: false
      description: How long to wait for a port.
      properties:
        process:
          description: The id or name of the process that is to listen. If it ends, so does the wait.
          type:
          - string
          - 'null'
        timeout_ms:
          description: By default 30 s, times the monitor's time scale.
          format: uint64
          minimum: 0
          type:
          - integer
          - 'null'
      type: object
info:
  description: The routes under /v1 of coppice-vmm's Unix socket. In a request, a null is the same as an absent field and an empty body the same as {}. Pages and blocks are 4 KiB. Limits are in limits.md.
  license:
    identifier: Apache-2.0
    name: Apache-2.0
  title: Coppice
  version: 0.1.0
openapi: 3.1.0
paths:
  /v1/audit:
    get:
      operationId: readAudit
      parameters:
      - in: query
        name: limit
        required: false
        schema:
          description: The most lines. By default 1000.
          format: uint
          maximum: 10000
          minimum: 0
          type:
          - integer
          - 'null'
      - in: query
        name: sandbox
        required: false
        schema:
          description: An id or a name, even of one that is deleted.
          type:
          - string
          - 'null'
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Audit'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Read the end of the audit log
  /v1/bases:
    get:
      operationId: listBases
      parameters: []
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Bases'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: List the files under the drives of every sandbox and snapshot
  /v1/bases/{digest}:
    get:
      operationId: findBase
      parameters:
      - in: path
        name: digest
        required: true
        schema:
          type: string
      responses:
        '204':
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Succeed if the monitor has the disk image with this digest
  /v1/diff:
    post:
      operationId: diff
      parameters: []
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/DiffRequest'
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Diff'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: List the files that differ between two snapshots or sandboxes
  /v1/images:
    get:
      operationId: listImages
      parameters: []
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Images'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: List the images
  /v1/layers/{layer}:
    get:
      operationId: getLayer
      parameters:
      - in: path
        name: layer
        required: true
        schema:
          $ref: '#/components/schemas/LayerId'
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Layer'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Describe a layer of the store
  /v1/layers/{layer}/{offset}:
    get:
      description: At offset 0, all of it is checked first.
      operationId: readLayer
      parameters:
      - in: path
        name: layer
        required: true
        schema:
          $ref: '#/components/schemas/LayerId'
      - in: path
        name: offset
        required: true
        schema:
          minimum: 0
          type: integer
      responses:
        '200':
          content:
            application/octet-stream: {}
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Read up to 8 MiB of a layer's file, and nothing at its end
    put:
      operationId: stageLayer
      parameters:
      - in: path
        name: layer
        required: true
        schema:
          $ref: '#/components/schemas/LayerId'
      - in: path
        name: offset
        required: true
        schema:
          minimum: 0
          type: integer
      requestBody:
        content:
          application/octet-stream: {}
      responses:
        '204':
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Add to a layer's staged copy, at its end or anew at 0
  /v1/leases:
    post:
      description: If it is the monitor that ends, the next keeps them for a while, for whoever asks for that lease.
      operationId: lease
      parameters: []
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/LeaseRequest'
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Lease'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Get this connection's lease, whose sandboxes are deleted when it closes
  /v1/metrics:
    get:
      operationId: metrics
      parameters: []
      responses:
        '200':
          content:
            text/plain:
              schema:
                type: string
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Read the metrics, in Prometheus's text format
  /v1/node/bundle:
    post:
      operationId: bundle
      parameters: []
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/BundleRequest'
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Bundle'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: 'For a fleet''s node: put a sandbox or a snapshot in a bundle. It stays here too'
  /v1/node/inventory:
    get:
      operationId: inventory
      parameters: []
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Inventory'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: 'For a fleet''s node: list what the monitor has'
  /v1/node/supply:
    post:
      description: It has only the streaming form, in which the monitor asks and the client answers.
      operationId: supply
      parameters:
      - in: header
        name: Upgrade
        schema:
          const: coppice-stream
          description: Asks for the streaming form.
      responses:
        '101':
          $ref: '#/components/responses/Stream'
        default:
          $ref: '#/components/responses/Error'
      summary: 'For a fleet''s node: offer to fetch the pages of stubs'
  /v1/node/unbundle:
    post:
      operationId: unbundle
      parameters: []
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/UnbundleRequest'
      responses:
        '204':
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: 'For a fleet''s node: add what a bundle has, with its ids. What is here already stays as it is'
  /v1/node/wake/{id}:
    post:
      operationId: wake
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      responses:
        '204':
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: 'For a fleet''s node: give a suspended sandbox a VM, if there is room'
  /v1/patch:
    post:
      description: It is UTF-8. A reply of over 1 MiB comes in chunks. A failure after that leaves out the last chunk.
      operationId: patch
      parameters: []
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/DiffRequest'
      responses:
        '200':
          content:
            application/octet-stream: {}
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Give the same as a patch for `git apply`, with paths relative to the folder
  /v1/sandboxes:
    get:
      operationId: listSandboxes
      parameters:
      - in: query
        name: label
        required: false
        schema:
          description: Only those with this KEY=VALUE, or with this KEY at all. If it is repeated, with each.
          items:
            type: string
          type:
          - array
          - 'null'
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Sandboxes'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: List the sandboxes
    post:
      description: The first use of an image in a machine shape boots it. Unless it is to be suspended, waits for a place to run.
      operationId: createSandbox
      parameters: []
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/CreateRequest'
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Sandbox'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Create a sandbox
  /v1/sandboxes/{id}:
    delete:
      description: The volumes that it writes take its copies as their contents, durably.
      operationId: deleteSandbox
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      responses:
        '204':
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: End a sandbox and its calls, and free the unnamed snapshots that only it held
    get:
      operationId: getSandbox
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Sandbox'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Describe a sandbox
    patch:
      operationId: updateSandbox
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/UpdateRequest'
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Sandbox'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Change a sandbox's labels or lifetime, without waking it
  /v1/sandboxes/{id}/adopt:
    post:
      description: The sandbox keeps its id, name, settings and ports, and where its rollback goes.
      operationId: adopt
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/AdoptRequest'
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Moved'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Go on as another sandbox is now, interrupting the calls under way
  /v1/sandboxes/{id}/checkpoint:
    post:
      operationId: checkpoint
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/CheckpointRequest'
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Checkpoint'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Take a snapshot and stand on it
  /v1/sandboxes/{id}/code:
    post:
      description: Closing the connection interrupts the cell, and undoes it if it is atomic.
      operationId: runCode
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      - in: header
        name: Upgrade
        schema:
          const: coppice-stream
          description: Asks for the streaming form.
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/CodeRequest'
      responses:
        '101':
          $ref: '#/components/responses/Stream'
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/CodeOutcome'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Run a cell in an interpreter that keeps its state
  /v1/sandboxes/{id}/console:
    get:
      operationId: console
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      responses:
        '200':
          content:
            text/plain:
              schema:
                type: string
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Read the last 64 KiB of the serial console, across rollbacks, as raw bytes
  /v1/sandboxes/{id}/drives/{drive}/export:
    post:
      operationId: exportDrive
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      - in: path
        name: drive
        required: true
        schema:
          type: string
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/ExportRequest'
      responses:
        '204':
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Write a drive, with all that the guest has written to it, to a new file
  /v1/sandboxes/{id}/exec:
    post:
      description: Wakes the sandbox. Closing the connection kills the call, and undoes it if it is atomic.
      operationId: exec
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      - in: header
        name: Upgrade
        schema:
          const: coppice-stream
          description: Asks for the streaming form.
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/ExecRequest'
      responses:
        '101':
          $ref: '#/components/responses/Stream'
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Outcome'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Run a call
  /v1/sandboxes/{id}/files:
    delete:
      operationId: removeFile
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      - in: query
        name: path
        required: true
        schema:
          description: Absolute, or relative to where a call starts.
          type: string
      - in: query
        name: recursive
        required: false
        schema:
          description: 'Only for removing: a folder goes with all that it holds.'
          type:
          - boolean
          - 'null'
      - in: query
        name: user
        required: false
        schema:
          description: Who does it, as for a call.
          type:
          - string
          - 'null'
      responses:
        '204':
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Remove a file, a link or a folder
    get:
      description: A reply of over 1 MiB comes in chunks. A failure after that leaves out the last chunk.
      operationId: readFile
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      - in: query
        name: exclude
        required: false
        schema:
          description: What an archive leaves out, each as a line of a .gitignore in the folder. It may be repeated.
          items:
            type: string
          type:
          - array
          - 'null'
      - in: query
        name: format
        required: false
        schema:
          description: With tar, any file or folder as an archive. By default raw.
          enum:
          - raw
          - tar
          type:
          - string
          - 'null'
      - in: query
        name: gitignore
        required: false
        schema:
          description: An archive leaves out, and a mirror spares, what the folder's .gitignore files say.
          type:
          - boolean
          - 'null'
      - in: query
        name: mirror
        required: false
        schema:
          description: 'Only for writing an archive: delete what it lacks, but for what is left out and every .git.'
          type:
          - boolean
          - 'null'
      - in: query
        name: mode
        required: false
        schema:
          description: In octal, and only for writing one file. By default the old file's, or 644.
          pattern: ^[0-7]+$
          type:
          - string
          - 'null'
      - in: query
        name: path
        required: true
        schema:
          description: Absolute, or relative to where a call starts.
          type: string
      - in: query
        name: user
        required: false
        schema:
          description: Who reads or writes it, as for a call.
          type:
          - string
          - 'null'
      responses:
        '200':
          content:
            application/octet-stream: {}
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Read a regular file, or any file or folder as a tar archive
    put:
      description: The body has any size, and comes with a Content-Length or in chunks.
      operationId: writeFile
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      - in: query
        name: exclude
        required: false
        schema:
          description: What an archive leaves out, each as a line of a .gitignore in the folder. It may be repeated.
          items:
            type: string
          type:
          - array
          - 'null'
      - in: query
        name: format
        required: false
        schema:
          description: With tar, any file or folder as an archive. By default raw.
          enum:
          - raw
          - tar
          type:
          - string
          - 'null'
      - in: query
        name: gitignore
        required: false
        schema:
          description: An archive leaves out, and a mirror spares, what the folder's .gitignore files say.
          type:
          - boolean
          - 'null'
      - in: query
        name: mirror
        required: false
        schema:
          description: 'Only for writing an archive: delete what it lacks, but for what is left out and every .git.'
          type:
          - boolean
          - 'null'
      - in: query
        name: mode
        required: false
        schema:
          description: In octal, and only for writing one file. By default the old file's, or 644.
          pattern: ^[0-7]+$
          type:
          - string
          - 'null'
      - in: query
        name: path
        required: true
        schema:
          description: Absolute, or relative to where a call starts.
          type: string
      - in: query
        name: user
        required: false
        schema:
          description: Who reads or writes it, as for a call.
          type:
          - string
          - 'null'
      requestBody:
        content:
          application/octet-stream: {}
      responses:
        '204':
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Replace a file, or unpack a tar archive in a folder
  /v1/sandboxes/{id}/files/list:
    get:
      operationId: listFiles
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      - in: query
        name: path
        required: true
        schema:
          description: Absolute, or relative to where a call starts.
          type: string
      - in: query
        name: recursive
        required: false
        schema:
          description: 'Only for removing: a folder goes with all that it holds.'
          type:
          - boolean
          - 'null'
      - in: query
        name: user
        required: false
        schema:
          description: Who does it, as for a call.
          type:
          - string
          - 'null'
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Files'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: List what a folder holds
  /v1/sandboxes/{id}/files/stat:
    get:
      operationId: statFile
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      - in: query
        name: path
        required: true
        schema:
          description: Absolute, or relative to where a call starts.
          type: string
      - in: query
        name: recursive
        required: false
        schema:
          description: 'Only for removing: a folder goes with all that it holds.'
          type:
          - boolean
          - 'null'
      - in: query
        name: user
        required: false
        schema:
          description: Who does it, as for a call.
          type:
          - string
          - 'null'
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/FileInfo'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Describe a file, a folder, or a link itself
  /v1/sandboxes/{id}/fork:
    post:
      description: Makes all or none. Those for which no place to run is free are born suspended.
      operationId: fork
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/ForkRequest'
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Fork'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Make sandboxes that go on from here
  /v1/sandboxes/{id}/lease:
    delete:
      operationId: detach
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      responses:
        '204':
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Free a sandbox from its lease, if it has one
  /v1/sandboxes/{id}/network:
    put:
      operationId: setNetwork
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/NetworkRequest'
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Sandbox'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Change what a sandbox may reach, and reset the connections that it no longer may have
  /v1/sandboxes/{id}/ports/{port}:
    post:
      description: It has only the streaming form, whose stdin and stdout are the connection's bytes.
      operationId: connect
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      - in: path
        name: port
        required: true
        schema:
          maximum: 65535
          minimum: 1
          type: integer
      - in: header
        name: Upgrade
        schema:
          const: coppice-stream
          description: Asks for the streaming form.
      responses:
        '101':
          $ref: '#/components/responses/Stream'
        default:
          $ref: '#/components/responses/Error'
      summary: Make a TCP connection to the guest's localhost
  /v1/sandboxes/{id}/ports/{port}/wait:
    post:
      description: If the time passes or the process ends first, the error is wrong_state.
      operationId: waitForPort
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      - in: path
        name: port
        required: true
        schema:
          maximum: 65535
          minimum: 1
          type: integer
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/WaitRequest'
      responses:
        '204':
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Wait until something in the guest listens on a TCP port
  /v1/sandboxes/{id}/processes:
    get:
      operationId: listProcesses
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Processes'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: List background processes, running calls, and calls that left processes behind
    post:
      description: It cannot be atomic. Its time limit and other limits still hold. A program that cannot be started is refused.
      operationId: startProcess
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/ExecRequest'
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Started'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Start a call in the background
  /v1/sandboxes/{id}/processes/{process}:
    delete:
      operationId: removeProcess
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      - in: path
        name: process
        required: true
        schema:
          description: An id or a name.
          type: string
      responses:
        '204':
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Kill a process and all that it started, and forget it
  /v1/sandboxes/{id}/processes/{process}/attach:
    post:
      description: A timeout or a closed connection only lets go of it.
      operationId: attach
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      - in: path
        name: process
        required: true
        schema:
          description: An id or a name.
          type: string
      - in: header
        name: Upgrade
        schema:
          const: coppice-stream
          description: Asks for the streaming form.
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/AttachRequest'
      responses:
        '101':
          $ref: '#/components/responses/Stream'
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Outcome'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Read a process's log and feed its input, until it ends
  /v1/sandboxes/{id}/processes/{process}/logs:
    get:
      operationId: readLogs
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      - in: path
        name: process
        required: true
        schema:
          description: An id or a name.
          type: string
      - in: query
        name: encoding
        required: false
        schema:
          anyOf:
          - $ref: '#/components/schemas/Encoding'
          - type: 'null'
          description: By default utf8.
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Logs'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Read what a process has written so far, and what rollbacks have undone of that
  /v1/sandboxes/{id}/processes/{process}/signal:
    post:
      operationId: signalProcess
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      - in: path
        name: process
        required: true
        schema:
          description: An id or a name.
          type: string
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/SignalRequest'
      responses:
        '204':
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Send a signal to a process and all that it started
  /v1/sandboxes/{id}/rollback:
    post:
      operationId: rollback
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/RollbackRequest'
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Rollback'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Go to a snapshot, interrupting the calls under way
  /v1/sandboxes/{id}/snapshots/{name}:
    get:
      description: That is its own of that name, or else its nearest ancestor's, or else the only one.
      operationId: findSnapshot
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      - in: path
        name: name
        required: true
        schema:
          type: string
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Snapshot'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Describe the snapshot that a name means to this sandbox
  /v1/sandboxes/{id}/suspend:
    post:
      operationId: suspend
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      responses:
        '204':
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Give the VM back, once the calls under way have ended
  /v1/sandboxes/{id}/tools/{name}:
    post:
      description: The body is the tool's input as it is, up to 16 MiB. Closing the connection stops the tool, and undoes it if it is atomic.
      operationId: callTool
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      - in: path
        name: name
        required: true
        schema:
          type: string
      - in: query
        name: encoding
        required: false
        schema:
          anyOf:
          - $ref: '#/components/schemas/Encoding'
          - type: 'null'
          description: Of stdout and stderr. By default utf8.
      - in: query
        name: fork
        required: false
        schema:
          description: Run it in a throwaway fork.
          type:
          - boolean
          - 'null'
      requestBody:
        content:
          application/octet-stream: {}
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ToolOutcome'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Call a tool, on the tier and with the grants that the policy gives it
  /v1/sandboxes/{id}/verify:
    post:
      operationId: verify
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Verification'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Compare all RAM and disk with the last capture or restore
  /v1/secrets:
    get:
      operationId: listSecrets
      parameters: []
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Secrets'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: List the secrets, without their values
  /v1/secrets/{name}:
    delete:
      operationId: deleteSecret
      parameters:
      - in: path
        name: name
        required: true
        schema:
          type: string
      responses:
        '204':
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Delete a secret. Its sandboxes' next requests carry only the placeholder
    put:
      operationId: setSecret
      parameters:
      - in: path
        name: name
        required: true
        schema:
          type: string
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/SecretRequest'
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Secret'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Create or replace a secret. Its sandboxes' next requests carry the new value
  /v1/shutdown:
    post:
      operationId: shutdown
      parameters: []
      responses:
        '204':
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: End the monitor, after writing everything to its store if it has one
  /v1/snapshots:
    get:
      operationId: listSnapshots
      parameters: []
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Snapshots'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: List the snapshots
    post:
      operationId: importSnapshot
      parameters: []
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/ImportRequest'
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Snapshot'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Check staged layers, and add their snapshot to the tree, durable
  /v1/snapshots/{id}:
    delete:
      operationId: deleteSnapshot
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      responses:
        '204':
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Delete a snapshot, harming neither its children nor the sandboxes on it
    get:
      operationId: getSnapshot
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Snapshot'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Describe a snapshot
  /v1/snapshots/{id}/layers:
    get:
      operationId: listLayers
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Manifest'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: List the layers and base images of a durable snapshot
  /v1/snapshots/{id}/persist:
    post:
      operationId: persist
      parameters:
      - in: path
        name: id
        required: true
        schema:
          description: An id or a name.
          type: string
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Snapshot'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Write a snapshot and its ancestors to the store, so that they would survive power loss
  /v1/store:
    get:
      operationId: storeUsage
      parameters: []
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/StoreUsage'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Say how much the store and the golden snapshots take
  /v1/store/backup:
    post:
      operationId: backUp
      parameters: []
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/BackupRequest'
      responses:
        '204':
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Copy every snapshot and sandbox to a new folder, which is a store of its own
  /v1/store/check:
    post:
      operationId: checkStore
      parameters: []
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/StoreCheck'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Read all of the store, and name what is damaged
  /v1/volumes:
    get:
      operationId: listVolumes
      parameters: []
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Volumes'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: List the volumes
    post:
      operationId: createVolume
      parameters: []
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/VolumeRequest'
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Volume'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Create an empty volume
  /v1/volumes/{name}:
    delete:
      operationId: deleteVolume
      parameters:
      - in: path
        name: name
        required: true
        schema:
          type: string
      responses:
        '204':
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Delete a volume that no sandbox holds. Snapshots and forks keep their copies
    get:
      operationId: getVolume
      parameters:
      - in: path
        name: name
        required: true
        schema:
          type: string
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Volume'
          description: Done.
        default:
          $ref: '#/components/responses/Error'
      summary: Describe a volume
servers:
- url: http://localhost
