# For each alert, series that make it fire at minute 20, in promtool's notation.
AstraRayNoServer: {'up{job="astraray-server"}': 0x20}
AstraRayServerDown: {'astraray_ready{job="astraray-server"}': 0x20}
AstraRayEtcdDown: {'astraray_etcd_up{pool="a",instance="b"}': 0x20}
AstraRayEtcdMemberDown: {'astraray_etcd_member_up{member="a"}': 0x20}
AstraRayEtcdFilling: {astraray_etcd_bytes: 81x20, astraray_etcd_quota_bytes: 100x20}
AstraRayEtcdSlow: {astraray_etcd_sync_seconds_total: 0+2x20, astraray_etcd_syncs_total: 0+10x20}
AstraRayGatewayDown: {'up{job="astraray-gateway"}': 0x20}
AstraRayAgentsCutOff: {astraray_connected: 0x20}
AstraRayProviderStuck: {'astraray_provider_troubled{kubernetes="a"}': 1x20}
AstraRayDiskFilling: {astraray_disk_free_bytes: 4x20, astraray_disk_bytes: 100x20}
AstraRayCertificateExpiring:
  astraray_certificate_start_timestamp_seconds: -10000x20
  astraray_certificate_expiry_timestamp_seconds: 2000x20
AstraRayManyNodesGone: {astraray_evictions_total: 0x17 6x3, 'astraray_nodes{state="ready"}': 10x17 4x3}
AstraRayNodesSilent: {'astraray_nodes{state="suspect"}': 2x20, 'astraray_nodes{state="ready"}': 8x20}
AstraRayClustersWaiting: {astraray_clusters_waiting: 1x20}
AstraRayRecoverySlow:
  astraray_recovery_seconds_bucket{le="300.0"}: 0x20
  astraray_recovery_seconds_bucket{le="900.0"}: 0+1x20
  astraray_recovery_seconds_bucket{le="+Inf"}: 0+1x20
AstraRayAppDown: {'astraray_app_state{state="waiting"}': 1x20}
AstraRayAppCrashing: {'astraray_app_state{state="crashing"}': 1x20}
AstraRayDeployFailed: {astraray_app_failed_version: 0x10 3x10}
AstraRayRequestsLost: {'astraray_requests_total{code="cluster_lost"}': 0+2x20, 'astraray_requests_total{code="ok"}': 0+98x20}
AstraRayAttemptsFailing: {'astraray_attempts_total{outcome="failed"}': 0+3x20, 'astraray_attempts_total{outcome="answered"}': 0+7x20}
AstraRayRequestsQueueing: {astraray_app_demand: 9x20, astraray_app_slots: 2x20}
