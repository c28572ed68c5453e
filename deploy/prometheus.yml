# Scrapes every container of the Docker Compose service "replica", which has one DNS address for each.
global:
  scrape_interval: 5s

scrape_configs:
  - job_name: actserve
    dns_sd_configs:
      - names: [replica]
        type: A
        port: 9090
        refresh_interval: 5s
