# The config of the node that wrote the fixture. Durations are 100 years, so that no stored case or series expires.
node:
  ae_title: FUSION
  host: 127.0.0.1
  port: ${DICOM_PORT}
  data_dir: database
  image_dir: images
  uid_root: 2.999.1
  max_object_mb: 100
  max_associations: 8
  disk_reserve_gb: 0.01
  network_timeout: 45s

peers:
  scanner: {ae_title: SCANNER, host: 127.0.0.0/24}
  tps: {ae_title: TPS, host: 127.0.0.1, port: "${SCP_PORT}"}
  archive: {ae_title: ARCHIVE, host: 127.0.0.1, port: "${SCP_PORT}", commitment: true}

routes:
  - name: head
    workflow: head
    inputs:
      fixed:
        modality: CT
        from: scanner
        body_part: head
        description: phantom
        exclude: cbct
        tags: {PatientID: ^HEAD-}
      moving:
        modality: MR
        from: [scanner]
        weighting: [T1, T2]
        body_part: head|brain
        description: T[12]
        exclude: survey
        tags: {PatientID: ^HEAD-}
        within: 36500d
      contours: {roi: ventricles, guide: false}
    quiet: 0.5s
    expire: 36500d
    deformable: iterative
    gate:
      min_brain_overlap_ml: 100
      min_brain_detail: 0.008
      max_mirror_share: 0.85
      max_rival_share: 0.92
      max_mean_displacement_mm: 5
      max_displacement_mm: 12
      min_jacobian: 0.5
      max_jacobian: 1.8
      max_inverse_consistency_mm: 3.5
      max_information_loss: 0.06
      max_target_shift_mm: 8
      max_target_volume_change: 0.4
    fusion:
      - {wavelet: db2, approximation: max, detail: min, mr_colour: grey}
    pixels: moving
    eyes: true
    send:
      tps: [rigid_registration, structures, fusion, report]
      archive: rigid_registration

  # Its stored cases were computed with `deformable: iterative`, so registering again cannot reproduce their transforms.
  - name: revised
    inputs:
      fixed: {modality: CT, tags: {PatientID: ^REVISED-}}
      moving: {modality: MR, tags: {PatientID: ^REVISED-}, within: 36500d}
      contours: {roi: gtv, required: true}
      dose: {show: wash}
    quiet: 0.5s
    expire: 36500d
    deformable: none
    gate: {min_brain_detail: 0.008, max_target_volume_change: 0.5}
    send:
      tps: [rigid_registration, structures, dose]

  - name: network
    inputs:
      fixed: {modality: CT, tags: {PatientID: ^NETWORK-}}
      moving: {modality: MR, tags: {PatientID: ^NETWORK-}, within: 36500d}
    quiet: 0.5s
    expire: 36500d
    deformable: network
    model: site.npz
    gate: {enabled: false}
    send:
      tps: [rigid_registration, deformable_registration]

  - name: liver
    workflow: liver-ultrasound
    inputs:
      fixed: {modality: CT, tags: {PatientID: ^LIVER-}}
      moving: {modality: US, tags: {PatientID: ^LIVER-}, within: 36500d}
      contours: {roi: ^liver$, vessels: portal}
    quiet: 0.5s
    expire: 36500d
    review: required
    search:
      cost: lts-cd
      liver_weight: 1.2
      vein_weight: 1.7
      probe_slack_mm: 17
      liver_share: 0.6
      vein_share: 0.88
      liver_clip_mm: 11
      vein_clip_mm: 4
      samples: 300
      population: 60
      generations: 400
      restarts: 3
      learning_period: 25
    gate: {min_liver_ml: 90, min_vein_match: 0.15, min_liver_match: 0.55, max_rival_match: 0.85}
    send:
      tps: [rigid_registration]

workers: {count: 1, timeout: 9m, attempts: 4}
delivery: {first_retry: 0.5s, longest_retry: 1s, alert_after: 2s}
retention: {finished: 36500d, unusable: 36500d}
http: {host: 127.0.0.1, port: "${HTTP_PORT}"}
console: {host: 127.0.0.1, port: "${CONSOLE_PORT}"}
webhook: http://127.0.0.1:${WEBHOOK_PORT}/alerts
