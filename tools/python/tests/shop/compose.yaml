version: "3.8"
services:
  database:
    image: services
    user: postgres
    command: [sh, /shop/database]
    volumes: [".:/shop:ro", "data:/var/lib/postgresql"]
  web:
    image: services
    command: [busybox, httpd, -f, -h, /shop]
    volumes: [".:/shop:ro"]
    ports: ["8080:80"]
    depends_on: [database]
volumes:
  data:
