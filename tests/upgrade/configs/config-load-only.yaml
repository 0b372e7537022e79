# The keys and values that config.yaml leaves out because they need further servers. No node runs with this file.
node:
  host: 127.0.0.2
  tls: {certificate: node.crt, key: node.key, ca: node.crt, port: 12762}

peers:
  pacs: {ae_title: PACS, host: localhost, port: 12763, tls: true}
  web: {dicomweb: "https://127.0.0.1:12764/dicom-web", authorization: "Bearer ${PACS_TOKEN}"}

routes:
  - name: fetching
    inputs:
      fixed: {modality: CT, fetch: {peer: pacs, method: move, every: 7m}}
      moving: {modality: MR, weighting: [FLAIR, PD, OTHER], fetch: {peer: pacs, method: get, every: 2h}}
      dose: {show: lines}
    deformable: network+iterative
    review: if-held
    pixels: fixed
    send:
      web: [original_mr, deformed_mr, rigid_mr, rigid_registration, deformable_registration, structures]
      pacs: [structures_on_mr, fusion, overlay, checkerboard, dose, report]
  - name: t1-to-t2
    inputs:
      fixed: {modality: MR, weighting: T2}
      moving: {modality: MR, weighting: T1}
  - name: liver
    workflow: liver-ultrasound
    inputs:
      fixed: {modality: CT}
      moving: {modality: US}
    search: {cost: cacd}
    send:
      web: [resampled_ct, side_by_side]

workers:
  count: 2
  dask: tls://127.0.0.1:12765
  tls: {certificate: node.crt, key: node.key, ca: node.crt}
http: {host: 127.0.0.2}
console: {host: 127.0.0.2, certificate: node.crt, key: node.key}
