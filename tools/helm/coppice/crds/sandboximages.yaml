apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sandboximages.coppice.internal
spec:
  group: coppice.internal
  scope: Namespaced
  names: {kind: SandboxImage, plural: sandboximages, singular: sandboximage}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Image, type: string, jsonPath: .spec.name}
        - {name: Source, type: string, jsonPath: .spec.source}
      schema:
        openAPIV3Schema:
          description: An image that sandboxes can start from, and its golden snapshots in the registry.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [name]
              properties:
                name: {type: string, description: What sandboxes call it.}
                source: {type: string, description: "The container image to pull, unless every node has it."}
            status:
              type: object
              properties:
                goldens:
                  description: One for each release and machine shape.
                  type: object
                  additionalProperties:
                    type: object
                    required: [maker, claimed]
                    properties:
                      maker: {type: string, description: The store that boots it.}
                      claimed: {type: integer, description: "When that began, in seconds since 1970."}
                      digest: {type: string, description: "That of its manifest, once it is published."}
