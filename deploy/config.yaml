# For compose.yaml: send a planning CT from Orthanc, and the node fetches the MR and stores its results there.
node: {ae_title: REGFUSE, host: 127.0.0.1, port: 11112, data_dir: /var/lib/regfuse}
peers:
  pacs: {ae_title: PACS, host: 127.0.0.1, port: 4242, commitment: true}
routes:
  - name: head
    inputs:
      fixed: {modality: CT, body_part: head|brain|skull|neck}
      moving: {modality: MR, weighting: [T1, T2, FLAIR], fetch: {peer: pacs}}
      contours: {roi: ventric}
    send:
      pacs: [deformed_mr, rigid_registration, deformable_registration, structures, fusion, report]
console: {host: 127.0.0.1, port: 8105}
http: {host: 127.0.0.1, port: 8104}
