# Values for prometheus-adapter's Helm chart. They hand the recorded signals of rules.yml to the autoscalers.
rules:
  custom:
    - seriesQuery: '{__name__=~"instance:kvbaton_.*",namespace!="",pod!=""}'
      resources: {overrides: {namespace: {resource: namespace}, pod: {resource: pod}}}
      name: {matches: "^instance:(.*):.*$", as: "${1}"}
      metricsQuery: max(<<.Series>>{<<.LabelMatchers>>}) by (<<.GroupBy>>)
