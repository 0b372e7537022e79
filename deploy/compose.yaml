# regfuse with Orthanc as its PACS, both on the host's loopback (Linux). Orthanc's pages: http://127.0.0.1:8042
services:
  regfuse:
    build: {context: .., dockerfile: deploy/Dockerfile}
    network_mode: host
    init: true
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 90s
    restart: unless-stopped
    tmpfs: [/tmp]
    volumes:
      - ./config.yaml:/etc/regfuse/config.yaml:ro
      - data:/var/lib/regfuse
      - kernels:/var/cache/regfuse

  pacs:
    image: jodogne/orthanc:1.12.4
    network_mode: host
    restart: unless-stopped
    volumes:
      - ./orthanc.json:/etc/orthanc/orthanc.json:ro
      - archive:/var/lib/orthanc/db

volumes:
  data:
  kernels:
  archive:
