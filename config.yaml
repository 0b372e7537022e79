# yaml-language-server: $schema=docs/config.schema.json
# Check this file with `regfuse check`. docs/configuration.md lists every key.

node:
  ae_title: REGFUSE
  host: 127.0.0.1            # the address that the scanners can reach
  port: 11112
  data_dir: ./data           # on a local disk

peers:                       # no other system may connect
  ct-sim: {ae_title: CT_SIM, host: 127.0.0.1}
  mr:     {ae_title: MR, host: 127.0.0.1}
  pacs:   {ae_title: PACS, host: 127.0.0.1}
  tps:    {ae_title: TPS, host: 127.0.0.1, port: 11113}     # a peer with a port is a destination

routes:
  - name: head
    workflow: head
    inputs:
      fixed:
        modality: CT
        from: [ct-sim, tps]  # planning CTs only: what the PACS forwards is diagnostic
        body_part: head|brain|skull|neck
      moving:
        modality: MR
        weighting: [T1, T2, FLAIR]     # one case for each weighting
        body_part: head|brain|skull|neck
        within: 30d
      contours: {roi: ventric}         # used if present; required: true waits for them
    quiet: 30s
    review: if-held          # with required, nothing is sent until a person releases it
    fusion: {wavelet: haar, approximation: avg, detail: avg}
    send:
      tps: [deformed_mr, rigid_registration, deformable_registration, structures, fusion, report]

console: {host: 127.0.0.1, port: 8105}   # add a login with `regfuse user password NAME`
http: {host: 127.0.0.1, port: 8104}      # /health and /metrics
